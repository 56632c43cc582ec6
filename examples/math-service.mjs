// The service `math` of count.xml, in JavaScript, with nothing but Node.js 26.
//
//   HEADRACE_TOKEN=… node examples/math-service.mjs
//
// It registers itself with HEADRACE_URL, keeps its lease, and drains on SIGTERM.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

const operations = new Map([["add", ({ a, b }) => a + b]]);

const server = createServer(async (request, response) => {
  const operation = request.method === "POST" && operations.get(request.url.slice(1));
  if (!operation) return response.writeHead(404).end(`no operation at ${request.url}`);
  try {
    const result = await operation(await json(request));
    response.writeHead(200, { "Content-Type": "application/json" }).end(JSON.stringify(result));
  } catch (error) {
    response.writeHead(500).end(String(error));
  }
});
await new Promise((listening) => server.listen(process.env.PORT ?? 0, "127.0.0.1", listening));

const { port } = server.address();
const headrace = process.env.HEADRACE_URL ?? "http://127.0.0.1:7411";

async function tell(method, query, body) {
  try {
    const reply = await fetch(`${headrace}/v1/services/math/endpoints/node-${port}${query}`, {
      method,
      headers: { Authorization: `Bearer ${process.env.HEADRACE_TOKEN}` },
      body: JSON.stringify(body),
    });
    const text = await reply.text();
    if (!reply.ok) console.error(text);
  } catch (error) {
    console.error(`no answer from ${headrace}: ${error.cause ?? error}`);
  }
}

const renew = () => tell("PUT", "", { url: `http://127.0.0.1:${port}`, ttl: "10s" });
let renewal = renew();
const renewals = setInterval(() => (renewal = renew()), 3000);

process.once("SIGTERM", async () => {
  clearInterval(renewals);
  await renewal;
  await tell("DELETE", "?wait=30s"); // It answers once the calls under way have ended.
  process.exit(0);
});
