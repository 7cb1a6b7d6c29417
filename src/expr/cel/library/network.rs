//! IP addresses and CIDR ranges.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Arguments, Function, Opaque, global, method};
use crate::expr::EvalError;
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, error};

const TEXT: &[T] = &[T::String];
const IP: &[T] = &[T::Ip];
const CIDR: &[T] = &[T::Cidr];

#[rustfmt::skip]
pub(super) const FUNCTIONS: &[Function] = &[
    global("ip", TEXT, T::Ip, |a| Ok(Val::opaque(Opaque::Ip(address(a, 0)?)))).costing(16),
    global("isIP", TEXT, T::Bool, |a| Ok(Val::Bool(parse_address(a.text(0)?).is_some()))).costing(16),
    global("ip.isCanonical", TEXT, T::Bool, |a| Ok(Val::Bool(address(a, 0)?.to_string() == a.text(0)?))).costing(16),
    method("family", IP, T::Int, |a| Ok(Val::Int(if a.ip(0)?.is_ipv4() { 4 } else { 6 }))),
    method("isUnspecified", IP, T::Bool, |a| Ok(Val::Bool(a.ip(0)?.is_unspecified()))),
    method("isLoopback", IP, T::Bool, |a| Ok(Val::Bool(a.ip(0)?.is_loopback()))),
    method("isLinkLocalMulticast", IP, T::Bool, |a| Ok(Val::Bool(is_link_local_multicast(a.ip(0)?)))),
    method("isLinkLocalUnicast", IP, T::Bool, |a| Ok(Val::Bool(is_link_local_unicast(a.ip(0)?)))),
    method("isGlobalUnicast", IP, T::Bool, |a| Ok(Val::Bool(is_global_unicast(a.ip(0)?)))),

    global("cidr", TEXT, T::Cidr, |a| Ok(Val::opaque(Opaque::Cidr(range(a, 0)?)))).costing(16),
    global("isCIDR", TEXT, T::Bool, |a| Ok(Val::Bool(parse_range(a.text(0)?).is_some()))).costing(16),
    method("containsIP", &[T::Cidr, T::Dyn], T::Bool, |a| Ok(Val::Bool(a.cidr(0)?.contains(&address(a, 1)?)))).costing(16),
    method("containsCIDR", &[T::Cidr, T::Dyn], T::Bool, |a| Ok(Val::Bool(a.cidr(0)?.contains(&range(a, 1)?)))).costing(16),
    method("ip", CIDR, T::Ip, |a| Ok(Val::opaque(Opaque::Ip(a.cidr(0)?.addr())))),
    method("masked", CIDR, T::Cidr, |a| Ok(Val::opaque(Opaque::Cidr(a.cidr(0)?.trunc())))),
    method("prefixLength", CIDR, T::Int, |a| Ok(Val::Int(a.cidr(0)?.prefix_len().into()))),
];

/// The address keeps its host bits.
fn parse_range(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let prefix = length
        .parse::<u8>()
        .ok()
        .filter(|it| it.to_string() == length)?;
    IpNet::new(parse_address(address)?, prefix).ok()
}

/// Kubernetes refuses IPv4 addresses in IPv6 form, which programs read in different ways.
fn parse_address(text: &str) -> Option<IpAddr> {
    text.parse()
        .ok()
        .filter(|address: &IpAddr| address.to_canonical() == *address)
}

/// An argument that is an address or its text.
fn address(a: &Arguments<'_, '_>, position: usize) -> Result<IpAddr, EvalError> {
    match a.value(position) {
        Val::String(text) => {
            parse_address(text).ok_or_else(|| error("the text is not an IP address"))
        }
        _ => a.ip(position).copied(),
    }
}

fn range(a: &Arguments<'_, '_>, position: usize) -> Result<IpNet, EvalError> {
    match a.value(position) {
        Val::String(text) => parse_range(text).ok_or_else(|| error("the text is not a CIDR range")),
        _ => a.cidr(position).copied(),
    }
}

fn is_link_local_multicast(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => matches!(address.octets(), [224, 0, 0, _]),
        IpAddr::V6(address) => matches!(address.octets(), [0xff, scope, ..] if scope & 0xf == 2),
    }
}

fn is_link_local_unicast(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Private ranges count as global here, as they do in Kubernetes.
fn is_global_unicast(address: &IpAddr) -> bool {
    !(address.is_unspecified()
        || address.is_loopback()
        || address.is_multicast()
        || is_link_local_unicast(address)
        || matches!(address, IpAddr::V4(address) if address.is_broadcast()))
}
