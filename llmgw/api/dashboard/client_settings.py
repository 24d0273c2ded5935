"""Lines for users to paste. A model's name is quoted for the language that it stands in."""

import json
from shlex import quote

from llmgw.api.dashboard.gateway_address import GatewayAddress
from llmgw.control.access.own_models import OwnModel

AUTHORITY_FILE = "llmgw-ca.pem"
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200}),
    "embed": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "GPU", "documents": ["A graphics card", "A pear"]}),
}


def _string(text: str) -> str:
    """For Python and TOML alike."""
    return json.dumps(text, ensure_ascii=False)


def _exports(**values: object) -> str:
    return "export " + " ".join(f"{name}={quote(str(value))}" for name, value in values.items())


def _trust(gateway: GatewayAddress, variable: str) -> list[str]:
    return [f'export {variable}="$PWD/{AUTHORITY_FILE}"'] if gateway.needs_authority else []


def curl(gateway: GatewayAddress, model: OwnModel) -> str:
    path, fields = _EXAMPLES[model.task or "generate"]
    trust = f" --cacert {AUTHORITY_FILE}" if gateway.needs_authority else ""
    body = json.dumps({"model": model.name, **fields}, ensure_ascii=False)
    return " \\\n  ".join(
        [
            f"curl {quote(f'{gateway.url}/v1/{path}')}{trust}",
            '-H "Authorization: Bearer $KEY" -H "Content-Type: application/json"',
            f"-d {quote(body)}",
        ]
    )


def by_client(gateway: GatewayAddress, model: OwnModel) -> dict[str, dict[str, str]]:
    """For each client that can use the model: its lines, by where they go."""
    if model.task == "rerank":
        return {}
    name, base = _string(model.name), f"{gateway.url}/v1"
    shell = [f'{_exports(OPENAI_BASE_URL=base)} OPENAI_API_KEY="$KEY"', *_trust(gateway, "SSL_CERT_FILE")]
    if model.chats:
        question = '[{"role": "user", "content": "Hello"}]'
        call = f"chat.completions.create(model={name}, messages={question})"
        langchain = f"from langchain_openai import ChatOpenAI\n\nchat = ChatOpenAI(model={name})"
    else:
        call = f'embeddings.create(model={name}, input="Hello")'
        langchain = "from langchain_openai import OpenAIEmbeddings\n\n"
        langchain += f"embeddings = OpenAIEmbeddings(model={name}, check_embedding_ctx_length=False)"
    found = {
        client: {"In a shell": "\n".join(shell), "In Python": code}
        for client, code in (
            ("OpenAI's Python client", f"import openai\n\nprint(openai.OpenAI().{call})"),
            ("LangChain", langchain),
        )
    }
    if model.chats:
        found |= {
            "Claude Code": _claude_code(gateway, model),
            "Codex": _codex(gateway, model),
            "Open WebUI": _open_webui(gateway),
        }
    return found


def _claude_code(gateway: GatewayAddress, model: OwnModel) -> dict[str, str]:
    lines = [
        f'{_exports(ANTHROPIC_BASE_URL=gateway.url)} ANTHROPIC_AUTH_TOKEN="$KEY"',
        _exports(ANTHROPIC_MODEL=model.name, ANTHROPIC_DEFAULT_HAIKU_MODEL=model.name),
    ]
    if model.context:
        lines.append(_exports(CLAUDE_CODE_MAX_CONTEXT_TOKENS=model.context))
    return {"In a shell": "\n".join([*lines, *_trust(gateway, "NODE_EXTRA_CA_CERTS"), "claude"])}


def _codex(gateway: GatewayAddress, model: OwnModel) -> dict[str, str]:
    lines = [f"model = {_string(model.name)}", 'model_provider = "llmgw"']
    if model.context:
        lines.append(f"model_context_window = {model.context}")
    lines += ["", "[model_providers.llmgw]", 'name = "llmgw"']
    lines += [f"base_url = {_string(f'{gateway.url}/v1')}", 'env_key = "OPENAI_API_KEY"']
    shell = ['export OPENAI_API_KEY="$KEY"', *_trust(gateway, "SSL_CERT_FILE"), "codex"]
    return {"In ~/.codex/config.toml": "\n".join(lines), "In a shell": "\n".join(shell)}


def _open_webui(gateway: GatewayAddress) -> dict[str, str]:
    address = _exports(OPENAI_API_BASE_URL=f"{gateway.url}/v1")
    lines = [f'{address} OPENAI_API_KEY="$KEY"', *_trust(gateway, "AIOHTTP_CLIENT_SSL_CERT_FILE")]
    return {"In a shell": "\n".join([*lines, "open-webui serve"])}
