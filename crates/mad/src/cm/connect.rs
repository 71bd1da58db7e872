//! A program's calls on one end of a connection.

use std::time::Duration;

use super::ports::Port;
use super::{Cm, Stage};
use crate::connection::Terms;
use crate::format::{CommId, IpHeader};
use crate::{Id, Params, QpType, Refused, RejectReason};

impl Cm {
    /// Asks the resolved destination for a connection, or on UD for its QP.
    pub fn connect(&mut self, now: Duration, id: Id, params: &Params) -> Result<(), Refused> {
        let endpoint = self.endpoint(id)?;
        let (&Stage::RouteResolved(path), Some(source), Some(dest)) =
            (&endpoint.stage, endpoint.source, endpoint.dest)
        else {
            return Err(Refused::WrongState);
        };
        let service = Port { space: endpoint.space, number: dest.port() }.service();
        let header = IpHeader { source, dest: dest.ip() };
        let terms = Terms::new(endpoint.qp_type, path);
        let connection = match terms.qp_type {
            QpType::Ud => self.manager.look_up(now, id, terms, service, header, params),
            _ => self.manager.connect(now, id, terms, service, header, params),
        }?;
        self.endpoint_mut(id)?.stage = Stage::Connection(connection);
        Ok(())
    }

    /// With parameters, accepts a connect request. Without, confirms a connect response: that
    /// end is then established, and gets no event to say so.
    pub fn accept(
        &mut self,
        now: Duration,
        id: Id,
        params: Option<&Params>,
    ) -> Result<(), Refused> {
        self.manager.accept(now, self.connection_of(id)?, params)?;
        self.endpoint_mut(id)?.undecided = false;
        self.hand_out(id)
    }

    /// Says no to a connect request or response, with at most 148 bytes (UD: 136). The reason is
    /// [`RejectReason::APPLICATION`] or [`RejectReason::VENDOR_OPTION`].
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
        self.hand_out(id)
    }

    /// Says that data has come to an accepted QP (COMM_EST), which stands in for a lost RTU.
    pub fn notify_established(&mut self, id: Id) -> Result<(), Refused> {
        self.manager.establish(self.connection_of(id)?)
    }

    /// Ends an established connection. The end that did not begin this gets its event first, and
    /// the other end only once that one has disconnected too or is destroyed.
    pub fn disconnect(&mut self, now: Duration, id: Id) -> Result<(), Refused> {
        self.manager.disconnect(now, self.connection_of(id)?);
        Ok(())
    }

    fn connection_of(&self, id: Id) -> Result<CommId, Refused> {
        match self.endpoint(id)?.stage {
            Stage::Connection(connection) => Ok(connection),
            _ => Err(Refused::WrongState),
        }
    }
}
