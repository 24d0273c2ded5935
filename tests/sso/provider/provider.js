// The certified oidc-provider, with a one-field login page, and a POST /control through which a test changes `world`.
import crypto from "node:crypto";
import fs from "node:fs";
import http from "node:http";
import https from "node:https";
import { json, text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { issuer, client, tls } = JSON.parse(process.argv[2]);
const YEAR = 365 * 86400;
const USUAL = {
  people: {}, // Claims by subject. Anyone else is disabled.
  outage: null, // "closed", "hanging", or {path, status, body}
  forge: null, // {grant, claims, header, key}: changes to the ID tokens of that grant type
  answer: {}, // Fields that replace those of the token endpoint's answer. null removes one.
  userinfo: {}, // The same, for userinfo
  metadata: {}, // The same, for discovery
};
let world = { ...USUAL };
let refreshes = 0, hanging = 0;

const stored = new Map();
class Adapter {
  constructor(kind) { this.kind = kind; }
  async upsert(id, payload) { stored.set(`${this.kind} ${id}`, payload); }
  async find(id) { return stored.get(`${this.kind} ${id}`); }
  async findByUid(uid) { return [...stored.values()].find((each) => each.kind === this.kind && each.uid === uid); }
  async consume(id) { stored.get(`${this.kind} ${id}`).consumed = 1; }
  async destroy(id) { stored.delete(`${this.kind} ${id}`); }
  async revokeByGrantId(id) { for (const [key, each] of stored) if (each.grantId === id) stored.delete(key); }
}

const newKey = () => crypto.generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
const encoded = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
const changed = (body, fields) =>
  Object.fromEntries(Object.entries({ ...body, ...fields }).filter(([, value]) => value !== null));

function forged(token, { claims, header, key: whose }) {
  const [head, body] = token.split(".", 2).map((part) => JSON.parse(Buffer.from(part, "base64url")));
  const signed = `${encoded(changed(head, header))}.${encoded(changed(body, claims))}`;
  if (header?.alg === "none") return `${signed}.`;
  if (header?.alg === "HS256") {
    return `${signed}.${crypto.createHmac("sha256", client.client_secret).update(signed).digest("base64url")}`;
  }
  return `${signed}.${crypto.sign("sha256", Buffer.from(signed), whose === "other" ? newKey() : key).toString("base64url")}`;
}

let key, provider, handle;
function startWithNewKey() {
  key = newKey();
  provider = new Provider(issuer, {
    adapter: Adapter,
    clients: [{ ...client, grant_types: ["authorization_code", "refresh_token"] }],
    jwks: { keys: [key.export({ format: "jwk" })] },
    cookies: { keys: ["only for tests"] },
    claims: { openid: ["sub"], profile: ["name", "preferred_username"], email: ["email"], groups: ["groups"] },
    features: { devInteractions: { enabled: false } },
    pkce: { required: () => true },
    rotateRefreshToken: true,
    // Long, for the tests that move llmgw's clock ahead.
    ttl: Object.fromEntries(
      ["AccessToken", "Grant", "IdToken", "Interaction", "RefreshToken", "Session"].map((kind) => [kind, YEAR])),
    findAccount: (_, sub) => world.people[sub] && { accountId: sub, claims: () => ({ ...world.people[sub], sub }) },
  });
  provider.use(async (context, next) => {
    await next();
    const route = context.oidc?.route;
    if (context.status !== 200) return;
    if (route === "discovery") context.body = changed(context.body, world.metadata);
    if (route === "userinfo") context.body = changed(context.body, world.userinfo);
    if (route !== "token") return;
    const grant = context.oidc.params.grant_type;
    if (grant === "refresh_token") refreshes += 1;
    if (world.forge && grant === (world.forge.grant ?? "authorization_code")) {
      context.body.id_token = forged(context.body.id_token, world.forge);
    }
    context.body = changed(context.body, world.answer);
  });
  handle = provider.callback();
}

async function interact(request, response) {
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    return response.end('<form method="post"><label>Who <input name="who"></label><button>Continue</button></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("who");
  const { params } = await provider.interactionDetails(request, response);
  if (!world.people[accountId]) {
    return provider.interactionFinished(request, response, { error: "access_denied", error_description: "<b>disabled</b>" });
  }
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

async function serve(request, response) {
  if (request.url === "/control") {
    const { reset, rotate, forget, ...changes } = await json(request);
    world = { ...(reset ? USUAL : world), ...changes };
    if (reset || forget) stored.clear();
    if (reset) refreshes = hanging = 0;
    if (rotate) startWithNewKey();
    const tokens = [...stored.values()].filter((each) => each.kind === "RefreshToken").map((each) => each.jti);
    return response.end(JSON.stringify({ refreshes, hanging, tokens }));
  }
  if (world.outage === "closed") return request.socket.destroy();
  if (world.outage === "hanging") return hanging++;
  if (world.outage?.path === request.url) return response.writeHead(world.outage.status).end(world.outage.body);
  return request.url.startsWith("/interaction/") ? interact(request, response) : handle(request, response);
}

startWithNewKey();
const { hostname, port } = new URL(issuer);
const pem = tls && fs.readFileSync(tls);
(tls ? https.createServer({ key: pem, cert: pem }, serve) : http.createServer(serve))
  .listen(port, hostname, () => console.log("listening"));
