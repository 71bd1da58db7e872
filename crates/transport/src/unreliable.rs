//! The responder for UC and UD, which sends no ACKs and drops what it cannot take.

use anyverbs_wire::{Body, Grh, Qpn};

use crate::responder::{Incoming, Refusal};
use crate::{Access, Completion, Discard, Failure, Host, Packet, Qp, Sender, WcOpcode};

impl Qp {
    pub(crate) fn on_unreliable(
        &mut self,
        packet: &Packet<'_>,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        // A gap loses the message. Its receive is kept for the next message.
        let responder = &mut self.responder;
        if packet.header.body.position().first {
            responder.incoming = Incoming::Nothing;
        } else if packet.header.psn != responder.expected || responder.incoming == Incoming::Nothing
        {
            responder.incoming = Incoming::Nothing;
            return Err(Discard::OutOfSequence);
        }
        let refusal = match self.execute(packet, host) {
            Ok(packets) => {
                self.responder.expected = packet.header.psn + packets;
                return Ok(());
            }
            Err(refusal) => refusal,
        };
        self.responder.incoming = Incoming::Nothing;
        match refusal {
            Refusal::NoReceive => return Err(Discard::NoReceive),
            // A receive that names bad memory is the program's own fault, and gets an error completion.
            Refusal::Fatal(failure @ Failure::LocalMemory(_)) => {
                self.fail_receive(failure, host);
                self.enter_error(host);
            }
            // Responder class D, which includes a message that is too long for its receive.
            Refusal::Fatal(_) => {}
        }
        Err(Discard::Refused)
    }

    pub(crate) fn on_datagram(
        &mut self,
        packet: &Packet<'_>,
        qkey: u32,
        source: Qpn,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        let (Body::Send(_, trailer), Some(grh)) = (packet.header.body, packet.grh) else {
            return Err(Discard::Malformed);
        };
        if qkey != self.attributes.qkey {
            return Err(Discard::WrongQkey);
        }
        let (id, buffer) = self.hold_receive(packet, host).map_err(|_| Discard::NoReceive)?;
        let length = Grh::LEN + packet.payload.len();
        if length > buffer.list.length() as usize {
            // Responder class D: anyone can send a long datagram, so the receive waits for the next.
            return Err(Discard::Refused);
        }
        let stored = (buffer.check(host, 0..length, Access::LOCAL_WRITE))
            .and_then(|()| buffer.scatter(host, 0, &grh.encode()))
            .and_then(|()| buffer.scatter(host, Grh::LEN, packet.payload));
        if let Err(denial) = stored {
            self.fail_receive(Failure::LocalMemory(denial), host);
            self.enter_error(host);
            return Err(Discard::Refused);
        }
        let sender = Some(Sender { qp: source, ipv4: grh.source.ip().is_ipv4(), lid: grh.lid });
        let completion = self.received(id, packet, WcOpcode::Receive, length as u32, trailer);
        host.complete(Completion { sender, ..completion });
        Ok(())
    }
}
