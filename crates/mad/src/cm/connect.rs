//! Connect, accept, reject and disconnect on an id.

use std::time::Duration;

use super::ports::Port;
use super::{Cm, IdState};
use crate::connection::ConnectionAttrs;
use crate::format::{CommId, IpHeader};
use crate::{Id, Params, QpType, Refused, RejectReason};

impl Cm {
    /// Sends a REQ to the resolved destination, or on UD a SIDR_REQ.
    pub fn connect(&mut self, now: Duration, id: Id, params: &Params) -> Result<(), Refused> {
        let endpoint = self.endpoint(id)?;
        let (&IdState::RouteResolved(path), Some(source), Some(dest)) =
            (&endpoint.state, endpoint.source, endpoint.dest)
        else {
            return Err(Refused::WrongState);
        };
        let service = Port { space: endpoint.space, number: dest.port() }.service();
        let header = IpHeader { source, dest: dest.ip() };
        let attrs = ConnectionAttrs::new(endpoint.qp_type, path);
        let connection = match attrs.qp_type {
            QpType::Ud => self.manager.send_sidr_req(now, id, attrs, service, header, params),
            _ => self.manager.connect(now, id, attrs, service, header, params),
        }?;
        self.endpoint_mut(id)?.state = IdState::Connection(connection);
        Ok(())
    }

    /// With parameters, accepts a connect request (REP). Without, confirms a connect response
    /// (RTU): the active side is then established, and gets no event for that.
    pub fn accept(
        &mut self,
        now: Duration,
        id: Id,
        params: Option<&Params>,
    ) -> Result<(), Refused> {
        self.manager.accept(now, self.connection_of(id)?, params)?;
        self.endpoint_mut(id)?.awaiting_accept = false;
        self.dequeue_request(id)
    }

    /// Rejects a connect request or response, with at most 148 bytes of private data (UD: 136). The
    /// reason is [`RejectReason::APPLICATION`] or [`RejectReason::VENDOR_OPTION`].
    pub fn reject(
        &mut self,
        now: Duration,
        id: Id,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), Refused> {
        let (RejectReason::APPLICATION | RejectReason::VENDOR_OPTION) = reason else {
            return Err(Refused::Reason(reason));
        };
        self.manager.reject(now, self.connection_of(id)?, reason, private_data)?;
        self.dequeue_request(id)
    }

    /// Reports that data has arrived on an accepted QP (COMM_EST), which substitutes for a lost RTU.
    pub fn notify_established(&mut self, id: Id) -> Result<(), Refused> {
        self.manager.establish(self.connection_of(id)?)
    }

    /// Disconnects an established connection. The receiver of the DREQ gets its event first; the
    /// sender gets its own only once the receiver has disconnected too or is destroyed.
    pub fn disconnect(&mut self, now: Duration, id: Id) -> Result<(), Refused> {
        self.manager.disconnect(now, self.connection_of(id)?);
        Ok(())
    }

    fn connection_of(&self, id: Id) -> Result<CommId, Refused> {
        match self.endpoint(id)?.state {
            IdState::Connection(connection) => Ok(connection),
            _ => Err(Refused::WrongState),
        }
    }
}
