import contextlib
import socketserver
import threading

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset


class NameServer:
    """Answers from `addresses`, which maps names to IPv4 addresses. `asked` holds the name in every question."""

    def __init__(self):
        self.addresses, self.asked = {}, []

    def heard_of(self, word):
        return [name for name in self.asked if word in name]

    def _answer(self, request, client, server):
        packet, listener = request
        query = dns.message.from_wire(packet)
        (question,) = query.question
        name = question.name.to_text(omit_final_dot=True).lower()
        self.asked.append(name)
        reply = dns.message.make_response(query, recursion_available=True)
        if name not in self.addresses:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", self.addresses[name]))
        listener.sendto(reply.to_wire(), client)

    @contextlib.contextmanager
    def serving(self, listener, address):
        with socketserver.UDPServer((address, 53), self._answer, bind_and_activate=False) as server:
            server.socket.close()
            server.socket = listener
            server.server_bind()
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()
