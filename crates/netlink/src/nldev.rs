//! The commands of the client NLDEV, which `rdma`, libibverbs and librdmacm ask.

use crate::message::{Attributes, Body, Request};
use crate::numbers::attribute::*;
use crate::numbers::{CLIENT_SHIFT, RDMA_NL_NLDEV, command, system};
use crate::resources::{self, Resource};
use crate::{Core, Device, Port, Refusal};

const RDMA_NODE_IB_CA: u8 = 1;
const RDMA_DRIVER_UNKNOWN: u32 = 0;

/// A device with its index.
pub struct Handle {
    pub index: u32,
    pub device: Device,
}

impl Handle {
    fn all(core: &impl Core) -> Result<impl Iterator<Item = Self>, Refusal> {
        Ok((0..).zip(core.devices()?).map(|(index, device)| Self { index, device }))
    }

    /// The one that a request names.
    fn named(given: &Attributes<'_>, core: &impl Core) -> Result<Self, Refusal> {
        let index = given.u32(DEV_INDEX)?.ok_or(Refusal::Missing("a device's index"))?;
        Self::all(core)?.nth(index as usize).ok_or(Refusal::NoDevice(index))
    }

    /// The port that a request names, if it does, and its number.
    pub fn named_port(&self, given: &Attributes<'_>) -> Result<Option<(u32, &Port)>, Refusal> {
        let find = |number| self.ports().find(|it| it.0 == number).ok_or(Refusal::NoPort(number));
        given.u32(PORT_INDEX)?.map(find).transpose()
    }

    fn required_port(&self, given: &Attributes<'_>) -> Result<(u32, &Port), Refusal> {
        self.named_port(given)?.ok_or(Refusal::Missing("a port's number"))
    }

    fn ports(&self) -> impl Iterator<Item = (u32, &Port)> {
        (1..).zip(&self.device.ports)
    }

    /// How every message about the device begins.
    pub fn body(&self) -> Body {
        Body::default().u32(DEV_INDEX, self.index).text(DEV_NAME, &self.device.name)
    }

    fn describe(&self) -> Body {
        let device = &self.device;
        let is_infiniband = device.ports.iter().any(|port| port.subnet.is_some());
        self.body()
            .u32(PORT_INDEX, device.ports.len() as u32)
            .u64(CAP_FLAGS, device.capabilities)
            .text(FW_VERSION, &device.firmware)
            .u64(NODE_GUID, device.guid)
            .u64(SYS_IMAGE_GUID, device.system_guid)
            .u8(DEV_NODE_TYPE, RDMA_NODE_IB_CA)
            .text(DEV_PROTOCOL, if is_infiniband { "ib" } else { "roce" })
    }

    fn describe_port(&self, (number, port): (u32, &Port)) -> Body {
        let mut body = self.body().u32(PORT_INDEX, number);
        if let Some(subnet) = port.subnet {
            body = body
                .u64(CAP_FLAGS, subnet.capabilities.into())
                .u64(SUBNET_PREFIX, subnet.prefix)
                .u32(LID, subnet.lid.into())
                .u32(SM_LID, subnet.sm_lid.into())
                .u8(LMC, subnet.lmc);
        }
        body = body.u8(PORT_STATE, port.state).u8(PORT_PHYS_STATE, port.physical_state);
        match &port.interface {
            Some(it) => body.u32(NDEV_INDEX, it.index).text(NDEV_NAME, &it.name),
            None => body,
        }
    }
}

fn char_device(given: &Attributes<'_>, core: &impl Core) -> Result<Body, Refusal> {
    let client = given.text(CHARDEV_TYPE)?.ok_or(Refusal::Missing("a character device's type"))?;
    let (device, port) = match given.get(DEV_INDEX) {
        Some(_) => {
            let handle = Handle::named(given, core)?;
            (Some(handle.index), handle.named_port(given)?.map(|(number, _)| number))
        }
        None if given.get(PORT_INDEX).is_some() => {
            return Err(Refusal::Missing("a device's index"));
        }
        None => (None, None),
    };
    if matches!(client, "umad" | "issm") && device.is_some() && port.is_none() {
        return Err(Refusal::Missing("a port's number"));
    }
    let file = core.char_device(client, device, port.unwrap_or(1));
    let file = file.ok_or(Refusal::NotFound("character device"))?;
    // No provider of libibverbs may take the device for its own.
    let driver = (client == "uverbs").then_some(RDMA_DRIVER_UNKNOWN);
    Ok(Body::default()
        .optional_u32(UVERBS_DRIVER_ID, driver)
        .u64(CHARDEV, file.number)
        .u64(CHARDEV_ABI, file.abi_version)
        .text(CHARDEV_NAME, &file.name))
}

fn port_statistics(given: &Attributes<'_>, core: &impl Core) -> Result<Body, Refusal> {
    let handle = Handle::named(given, core)?;
    let (port, _) = handle.required_port(given)?;
    let counters = core.hardware_counters(handle.index, port)?;
    let entries = counters.into_iter().map(|(name, value)| {
        Body::default().text(STAT_HWCOUNTER_ENTRY_NAME, name).u64(STAT_HWCOUNTER_ENTRY_VALUE, value)
    });
    Ok(handle.body().u32(PORT_INDEX, port).table(STAT_HWCOUNTERS, STAT_HWCOUNTER_ENTRY, entries))
}

/// The bodies of the messages that answer a request.
pub fn execute(request: &Request<'_>, core: &impl Core) -> Result<Vec<Body>, Refusal> {
    use command::*;
    if request.kind() >> CLIENT_SHIFT != RDMA_NL_NLDEV {
        return Err(Refusal::UnknownCommand);
    }
    let (given, is_dump) = (&Attributes::parse(request.body)?, request.is_dump());
    let named = || Handle::named(given, core);
    let devices = || Ok(if is_dump { Handle::all(core)?.collect() } else { vec![named()?] });
    let list = |resource: Resource| {
        if is_dump {
            resource.dump(&named()?, given, core)
        } else {
            resource.get(&named()?, given, core).map(|body| vec![body])
        }
    };
    match request.kind() % (1 << CLIENT_SHIFT) {
        GET => Ok(devices()?.iter().map(Handle::describe).collect()),
        PORT_GET => {
            let handle = named()?;
            let ports =
                if is_dump { handle.ports().collect() } else { vec![handle.required_port(given)?] };
            Ok(ports.into_iter().map(|port| handle.describe_port(port)).collect())
        }
        GET_CHARDEV if !is_dump => Ok(vec![char_device(given, core)?]),
        // A fabric belongs to one network namespace, and a fork leaves the parent its pages.
        SYS_GET if !is_dump => {
            Ok(vec![Body::default().u8(system::NETNS_MODE, 0).u8(system::COPY_ON_FORK, 1)])
        }
        RES_GET => devices()?.iter().map(|handle| resources::summary(handle, core)).collect(),
        RES_PD_GET => list(Resource::Pd),
        RES_CQ_GET => list(Resource::Cq),
        RES_QP_GET => list(Resource::Qp),
        RES_MR_GET => list(Resource::Mr),
        RES_CTX_GET => list(Resource::Context),
        RES_SRQ_GET => list(Resource::Srq),
        RES_CM_ID_GET => Err(Refusal::Unsupported("the connection manager's ids")),
        RES_QP_GET_RAW | RES_CQ_GET_RAW | RES_MR_GET_RAW => {
            Err(Refusal::Unsupported("raw objects"))
        }
        STAT_GET if !is_dump && given.get(STAT_RES).is_none() => {
            Ok(vec![port_statistics(given, core)?])
        }
        STAT_GET => Err(Refusal::Unsupported("the counters of single objects")),
        STAT_GET_STATUS => Err(Refusal::Unsupported("optional counters")),
        SET | NEWLINK | DELLINK | SYS_SET | STAT_SET | STAT_DEL => Err(Refusal::ReadOnly),
        _ => Err(Refusal::UnknownCommand),
    }
}
