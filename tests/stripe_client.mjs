// Charges through Stripe's own Node client, behind a proxy that drops the first response, and
// then provokes each of the layer's refusals. The key "stuck" must be in doubt, and "busy" held.

import http from "node:http";
import { createRequire } from "node:module";

const [modules, port] = process.argv.slice(2);
const Stripe = createRequire(`${modules}/`)("stripe");

let posts = 0;
const proxy = http.createServer((request, response) => {
  const { url: path, method, headers } = request;
  const forwarded = http.request({ host: "127.0.0.1", port, path, method, headers }, (answer) => {
    if (method === "POST" && ++posts === 1) return request.socket.destroy();
    answer.pipe(response.writeHead(answer.statusCode, answer.headers));
  });
  request.pipe(forwarded);
});
await new Promise((listening) => proxy.listen(0, "127.0.0.1", listening));

const stripe = Stripe("sk_alice", {
  host: "127.0.0.1",
  port: proxy.address().port,
  protocol: "http",
  maxNetworkRetries: 2,
  telemetry: false,
});

const charge = await stripe.charges.create({ amount: 1000 }, { idempotencyKey: "order" });
console.log(`requests=${posts} replayed=${charge.lastResponse.headers["idempotent-replayed"]}`);

for (const idempotencyKey of ["busy", "order", "stuck"]) {
  await stripe.charges.create({ delay_ms: 60000, amount: 10 }, { idempotencyKey }).then(
    (value) => console.log(`returned ${JSON.stringify(value)}`),
    (error) => console.log(`raised ${error.statusCode} ${error.rawType} ${error.code}`),
  );
}
process.exit();
