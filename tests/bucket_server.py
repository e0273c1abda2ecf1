"""As much of Google Cloud Storage's JSON API as small runs need, with its preconditions."""

import base64
import http.server
import itertools
import json
import urllib.parse

import google_crc32c


class BucketServer(http.server.ThreadingHTTPServer):
    """Has one bucket, "runs". `before_write(name)` may act first, or return a status to fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations = {}, itertools.count(1)
        self.before_write = lambda name: None
        self.lists_checksums = True  # False under customer-managed encryption keys.

    def put_object(self, name, content, metadata=None):
        resource = {
            "name": name,
            "generation": str(next(self.generations)),
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "metadata": metadata,
        }
        self.objects[name] = resource, content
        return resource

    def get_contents(self):
        return {name: content for name, (_, content) in self.objects.items()}


class _Handler(http.server.BaseHTTPRequestHandler):
    def handle_request(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, is_known_bucket, name = url.path.partition("/b/runs/o")
        result = (
            self.apply_request(urllib.parse.unquote(name[1:]), query, body)
            if is_known_bucket
            else 404
        )
        status = result if isinstance(result, int) else 200
        reply = result if isinstance(result, bytes) else json.dumps(result).encode()
        reply = reply if status == 200 else b"{}"
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_DELETE = handle_request

    def apply_request(self, name, query, body):
        objects = self.server.objects
        if self.command == "GET" and not name:
            listed = [resource for resource, _ in objects.copy().values()]
            if not self.server.lists_checksums:
                listed = [{key: a[key] for key in a if key != "crc32c"} for a in listed]
            return {"items": [a for a in listed if a["name"].startswith(query.get("prefix", ""))]}
        if self.command == "POST":
            parts = body.split(b"\r\n--" + self.headers.get_boundary().encode())[:2]
            header, content = (part.partition(b"\r\n\r\n")[2] for part in parts)
            name, metadata = json.loads(header)["name"], json.loads(header).get("metadata")
        if self.command != "GET" and (failure := self.server.before_write(name)):
            return failure
        resource, stored = objects.get(name, ({"generation": "0"}, None))
        generation = resource["generation"]
        if self.command != "POST" and (
            stored is None or query.get("generation", generation) != generation
        ):
            return 404
        if query.get("ifGenerationMatch", generation) != generation:
            return 412
        if self.command == "POST":
            return self.server.put_object(name, content, metadata)
        if self.command == "DELETE":
            return objects.pop(name)[0]
        return stored if query.get("alt") == "media" else resource

    def log_message(self, *_):
        pass
