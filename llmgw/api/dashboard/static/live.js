// Keeps a page current by fetching it again and changing only what differs, so that focus, typed text,
// ticked boxes, open sections and scroll positions all stay.
"use strict";

const live = (() => {
  const main = document.getElementById("main");
  const button = document.getElementById("live");
  const stale = document.getElementById("stale");
  const EVERY = 2000;
  let timer, request, lastText, paused = false, freshAt = new Date();

  const parse = (text) => new DOMParser().parseFromString(text, "text/html");

  function refusal(answer, text) {
    const json = answer.headers.get("Content-Type")?.includes("json");
    const why = json ? JSON.parse(text).error : parse(text).querySelector(".error")?.textContent;
    return why ?? `the server answers ${answer.status}`;
  }

  const atItsEnd = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  const callbacks = {
    beforeNodeMorphed: (old, fresh) => !old.hasAttribute?.("data-keep") && !old.isEqualNode(fresh),
    // What the reader has opened or typed is theirs.
    beforeAttributeUpdated: (name, element) => name !== "open" && (name !== "value" || element.type === "hidden"),
  };

  function morph(fresh) {
    const focused = document.activeElement, home = focused.parentNode, led = focused.href;
    const following = [...main.querySelectorAll("[data-tail]")].filter(atItsEnd);
    Idiomorph.morph(main, [...fresh.childNodes], { morphStyle: "innerHTML", callbacks });
    for (const log of following) log.scrollTop = log.scrollHeight;
    // A focused "Hold" must not turn into "Release" under a key press.
    const turned = focused.matches("[data-dialog]") && focused.href.split("&")[0] !== led.split("&")[0];
    const nearby = home?.isConnected && home.querySelector("a:not([data-dialog])");
    const wanted = focused.isConnected && !turned ? focused : nearby || main;
    if (wanted !== document.activeElement) wanted.focus({ preventScroll: true });
  }

  function show(text) {
    if (text === lastText) return;
    lastText = text;
    const page = parse(text);
    const edition = (each) => each.querySelector("meta[name=edition]").content;
    if (edition(page) !== edition(document)) return warn("llmgw was upgraded. Reload this page.");
    document.title = page.title;
    // A sign-in in another tab makes a new session, whose token the open forms need.
    const { value: token } = page.querySelector("[name=csrf]");
    for (const field of document.querySelectorAll("[name=csrf]")) field.value = token;
    morph(page.getElementById("main"));
    document.dispatchEvent(new Event("refreshed"));
  }

  function warn(words) {
    if (stale.textContent !== words) stale.textContent = words;
    stale.hidden = !words;
    main.classList.toggle("old", Boolean(words));
    button.textContent = words ? "Offline" : paused ? "Paused" : "Live";
    button.dataset.state = button.textContent;
  }

  async function refresh() {
    if (!button || !main.hasAttribute("data-live")) return;
    clearTimeout(timer);
    request?.abort();
    const mine = (request = new AbortController()), began = performance.now();
    const since = `This is how things stood at ${freshAt.toLocaleTimeString()}.`;
    try {
      const signal = AbortSignal.any([mine.signal, AbortSignal.timeout(20000)]);
      const answer = await fetch(location.href, { headers: { "X-Llmgw-Live": "1" }, signal });
      // Not over an open form: what was typed there can still be sent after signing in again.
      if (answer.status === 401 && !document.querySelector("dialog[open] form")) return location.reload();
      const text = await answer.text();
      if (answer.ok) {
        freshAt = new Date();
        warn("");
        show(text);
      } else {
        warn(`This page cannot be updated: ${refusal(answer, text)}. ${since}`);
      }
    } catch {
      if (mine.signal.aborted) return;
      warn(`The server does not answer. ${since}`);
    }
    // A slow server is asked less often, so that open pages cannot be what overloads it.
    later(Math.min(Math.max(EVERY, 10 * (performance.now() - began)), 10000));
  }

  function later(wait) {
    clearTimeout(timer);
    timer = setTimeout(() => paused || document.hidden || refresh(), wait);
  }

  function go(address) {
    history.replaceState(null, "", address);
    return refresh();
  }

  if (button && main.hasAttribute("data-live")) {
    button.hidden = false;
    button.addEventListener("click", () => {
      paused = !paused;
      button.setAttribute("aria-pressed", paused);
      warn("");
      if (!paused) refresh();
    });
    document.addEventListener("visibilitychange", () => paused || document.hidden || refresh());
    warn("");
    later(EVERY);
  }
  return { refresh, go, parse, refusal };
})();
