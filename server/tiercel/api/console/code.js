// Formats a request as source code. The code never contains the API key.

import { baseUrl, hasKey } from "./api.js";
import { copyText } from "./clipboard.js";
import { getElement } from "./dom.js";
import { createCodeElement } from "./markdown.js";

const KEY_VARIABLE = "TIERCEL_API_KEY";
const KEY_COMMENT = `Set the environment variable ${KEY_VARIABLE} to your API key.`;
const CA_COMMENT = "The certificate is this server's CA, which 'tiercel ca' also prints.";

let caCertificate = null; // in PEM, if the server uses its generated certificate

export function setCaCertificate(pem) {
  caCertificate = location.protocol === "https:" ? pem?.trim() : null;
}

const quoteForShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const joinLines = (...lines) =>
  lines
    .flat()
    .filter((line) => typeof line === "string")
    .join("\n");
const listComments = () => [hasKey() && KEY_COMMENT, caCertificate && CA_COMMENT].filter(Boolean);
const formatComments = (prefix) => listComments().map((comment) => `${prefix} ${comment}`);

function formatCurl(request) {
  const lines = [
    `curl ${quoteForShell(`${baseUrl}/chat/completions`)}`,
    hasKey() && `-H "Authorization: Bearer $${KEY_VARIABLE}"`,
    "-H 'Content-Type: application/json'",
    `-d ${quoteForShell(JSON.stringify(request, null, 2))}`,
    caCertificate && `--cacert /dev/stdin <<'EOF'\n${caCertificate}\nEOF`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

function formatPython(request) {
  const imports = [hasKey() && "import os", caCertificate && "import ssl"].filter(Boolean);
  // A request contains no true, false or null, so its JSON is also valid Python.
  const formatArgument = ([name, value]) =>
    `    ${name}=${JSON.stringify(value, null, 4).replaceAll("\n", "\n    ")},`;
  return joinLines(
    imports.length ? [...imports, ""] : [],
    "import openai\n",
    formatComments("#"),
    caCertificate && `context = ssl.create_default_context(cadata="""${caCertificate}""")`,
    "client = openai.OpenAI(",
    `    base_url=${JSON.stringify(baseUrl)},`,
    `    api_key=${hasKey() ? `os.environ["${KEY_VARIABLE}"]` : '"none"'},`,
    caCertificate && "    http_client=openai.DefaultHttpxClient(verify=context),",
    ")",
    "stream = client.chat.completions.create(",
    Object.entries(request).map(formatArgument),
    "    stream=True,",
    ")",
    "for chunk in stream:",
    '    print(chunk.choices[0].delta.content or "", end="", flush=True)',
  );
}

function formatJavaScript(request) {
  const apiKey = hasKey() ? `process.env.${KEY_VARIABLE}` : '"none"';
  const body = JSON.stringify({ ...request, stream: true }, null, 2);
  return joinLines(
    caCertificate && 'import tls from "node:tls";',
    'import OpenAI from "openai";\n',
    formatComments("//"),
    caCertificate &&
      `tls.setDefaultCACertificates([...tls.getCACertificates(), \`${caCertificate}\`]);`,
    `const client = new OpenAI({ baseURL: ${JSON.stringify(baseUrl)}, apiKey: ${apiKey} });`,
    `const stream = await client.chat.completions.create(${body});`,
    'for await (const chunk of stream) process.stdout.write(chunk.choices[0].delta.content ?? "");',
  );
}

// Each entry has a formatter and the name of its highlight.js grammar. The shell code has no
// comments, because an interactive zsh would run them as commands.
const LANGUAGES = {
  curl: [formatCurl, "bash"],
  Python: [formatPython, "python"],
  JavaScript: [formatJavaScript, "javascript"],
};

const [language, code, copyButton] = ["language", "code", "copy"].map(getElement);

export function showCode(request) {
  language.onchange = () => {
    const [formatRequest, grammarName] = LANGUAGES[language.value];
    code.replaceChildren(createCodeElement(formatRequest(request), grammarName));
  };
  language.onchange();
  getElement("code-note").textContent = listComments().join(" ");
  getElement("code-dialog").showModal();
}

language.append(...Object.keys(LANGUAGES).map((name) => new Option(name)));
copyButton.onclick = () => copyText(code.textContent, copyButton);
