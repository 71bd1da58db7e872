//! The commands of the NLDEV client, which `rdma`, libibverbs and librdmacm send.

use crate::message::{Attributes, Body, Request};
use crate::numbers::attribute::*;
use crate::numbers::{CLIENT_SHIFT, RDMA_NL_NLDEV, command, system};
use crate::resources::{self, Resource};
use crate::{Core, Device, Port, Refusal};

const RDMA_NODE_IB_CA: u8 = 1;
const RDMA_DRIVER_UNKNOWN: u32 = 0;

/// A device with its index.
pub struct IndexedDevice {
    pub index: u32,
    pub device: Device,
}

impl IndexedDevice {
    fn all(core: &impl Core) -> Result<impl Iterator<Item = Self>, Refusal> {
        Ok((0..).zip(core.devices()?).map(|(index, device)| Self { index, device }))
    }

    /// The device that a request names.
    fn named(attrs: &Attributes<'_>, core: &impl Core) -> Result<Self, Refusal> {
        let index = attrs.u32(DEV_INDEX)?.ok_or(Refusal::Missing("a device's index"))?;
        Self::all(core)?.nth(index as usize).ok_or(Refusal::NoDevice(index))
    }

    /// The port that a request names, if it does, and its number.
    pub fn named_port(&self, attrs: &Attributes<'_>) -> Result<Option<(u32, &Port)>, Refusal> {
        let find = |number| self.ports().find(|it| it.0 == number).ok_or(Refusal::NoPort(number));
        attrs.u32(PORT_INDEX)?.map(find).transpose()
    }

    fn required_port(&self, attrs: &Attributes<'_>) -> Result<(u32, &Port), Refusal> {
        self.named_port(attrs)?.ok_or(Refusal::Missing("a port's number"))
    }

    fn ports(&self) -> impl Iterator<Item = (u32, &Port)> {
        (1..).zip(&self.device.ports)
    }

    /// The attributes that begin every message about the device.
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

fn char_device(attrs: &Attributes<'_>, core: &impl Core) -> Result<Body, Refusal> {
    let client = attrs.text(CHARDEV_TYPE)?.ok_or(Refusal::Missing("a character device's type"))?;
    let (device, port) = match attrs.get(DEV_INDEX) {
        Some(_) => {
            let dev = IndexedDevice::named(attrs, core)?;
            (Some(dev.index), dev.named_port(attrs)?.map(|(number, _)| number))
        }
        None if attrs.get(PORT_INDEX).is_some() => {
            return Err(Refusal::Missing("a device's index"));
        }
        None => (None, None),
    };
    if matches!(client, "umad" | "issm") && device.is_some() && port.is_none() {
        return Err(Refusal::Missing("a port's number"));
    }
    let file = core.char_device(client, device, port.unwrap_or(1));
    let file = file.ok_or(Refusal::NotFound("character device"))?;
    // The driver ID is "unknown", so that no provider of libibverbs claims the device.
    let driver = (client == "uverbs").then_some(RDMA_DRIVER_UNKNOWN);
    Ok(Body::default()
        .optional_u32(UVERBS_DRIVER_ID, driver)
        .u64(CHARDEV, file.number)
        .u64(CHARDEV_ABI, file.abi_version)
        .text(CHARDEV_NAME, &file.name))
}

fn port_statistics(attrs: &Attributes<'_>, core: &impl Core) -> Result<Body, Refusal> {
    let dev = IndexedDevice::named(attrs, core)?;
    let (port, _) = dev.required_port(attrs)?;
    let counters = core.hardware_counters(dev.index, port)?;
    let entries = counters.into_iter().map(|(name, value)| {
        Body::default().text(STAT_HWCOUNTER_ENTRY_NAME, name).u64(STAT_HWCOUNTER_ENTRY_VALUE, value)
    });
    Ok(dev.body().u32(PORT_INDEX, port).table(STAT_HWCOUNTERS, STAT_HWCOUNTER_ENTRY, entries))
}

/// The bodies of the messages that answer a request.
pub fn execute(request: &Request<'_>, core: &impl Core) -> Result<Vec<Body>, Refusal> {
    use command::*;
    if request.kind() >> CLIENT_SHIFT != RDMA_NL_NLDEV {
        return Err(Refusal::UnknownCommand);
    }
    let (attrs, is_dump) = (&Attributes::parse(request.body)?, request.is_dump());
    let named = || IndexedDevice::named(attrs, core);
    let devices = || Ok(if is_dump { IndexedDevice::all(core)?.collect() } else { vec![named()?] });
    let list = |resource: Resource| {
        if is_dump {
            resource.dump(&named()?, attrs, core)
        } else {
            resource.get(&named()?, attrs, core).map(|body| vec![body])
        }
    };
    match request.kind() % (1 << CLIENT_SHIFT) {
        GET => Ok(devices()?.iter().map(IndexedDevice::describe).collect()),
        PORT_GET => {
            let dev = named()?;
            let ports =
                if is_dump { dev.ports().collect() } else { vec![dev.required_port(attrs)?] };
            Ok(ports.into_iter().map(|port| dev.describe_port(port)).collect())
        }
        GET_CHARDEV if !is_dump => Ok(vec![char_device(attrs, core)?]),
        // A fabric belongs to one network namespace, and after a fork the parent keeps its
        // registered pages.
        SYS_GET if !is_dump => {
            Ok(vec![Body::default().u8(system::NETNS_MODE, 0).u8(system::COPY_ON_FORK, 1)])
        }
        RES_GET => devices()?.iter().map(|dev| resources::summary(dev, core)).collect(),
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
        STAT_GET if !is_dump && attrs.get(STAT_RES).is_none() => {
            Ok(vec![port_statistics(attrs, core)?])
        }
        STAT_GET => Err(Refusal::Unsupported("the counters of single objects")),
        STAT_GET_STATUS => Err(Refusal::Unsupported("optional counters")),
        SET | NEWLINK | DELLINK | SYS_SET | STAT_SET | STAT_DEL => Err(Refusal::ReadOnly),
        _ => Err(Refusal::UnknownCommand),
    }
}
