"""Charges through Stripe's own client, behind a proxy that drops the first response."""

import http.client
import http.server
import sys
import threading

import stripe

posts = 0


class Proxy(http.server.BaseHTTPRequestHandler):
    def forward(self):
        global posts
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        service = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
        service.request(self.command, self.path, body, dict(self.headers))
        response = service.getresponse()
        body = response.read()
        posts += self.command == "POST"
        if posts == 1:
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = forward


proxy = http.server.HTTPServer(("127.0.0.1", 0), Proxy)
threading.Thread(target=proxy.serve_forever, daemon=True).start()

stripe.api_base = f"http://127.0.0.1:{proxy.server_port}"
stripe.api_key = "sk_alice"
stripe.enable_telemetry = False
stripe.max_network_retries = 2

charge = stripe.Charge.create(amount=1000, currency="usd")
replayed = charge.last_response.headers["idempotent-replayed"]
charged = stripe.Balance.retrieve().charged
print(f"requests={posts} amount={charge.amount} replayed={replayed} charged={charged}")
