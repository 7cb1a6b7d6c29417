//! PEM, base64, and as much of DER as it takes to walk a structure and to rebuild one.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use x509_parser::asn1_rs::{Any, FromDer as _};

pub(in crate::images) const SEQUENCE: u8 = 0x30;
const MAX_ELEMENTS: usize = 256;

pub(in crate::images) fn base64(text: &str) -> Option<Vec<u8>> {
    let packed: String = text.split_whitespace().collect();
    STANDARD.decode(packed).ok()
}

/// Each block of this label, or `None` for one that is damaged. Line breaks and indentation do
/// not matter, since YAML and shells change both.
pub(super) fn pem<'a>(text: &'a str, label: &'a str) -> impl Iterator<Item = Option<Vec<u8>>> {
    text.split("-----BEGIN ")
        .skip(1)
        .filter_map(move |block| block.strip_prefix(label)?.strip_prefix("-----"))
        .map(|block| base64(block.split_once("-----END ")?.0))
}

#[derive(Clone, Copy)]
pub(in crate::images) struct Element<'a> {
    pub(in crate::images) tag: u8,
    pub(in crate::images) content: &'a [u8],
    /// With its tag and length.
    pub(in crate::images) whole: &'a [u8],
}

impl<'a> Element<'a> {
    pub(in crate::images) fn first(der: &'a [u8]) -> Option<Self> {
        let (rest, any) = Any::from_der(der).ok()?;
        Some(Self {
            tag: *der.first()?,
            content: any.data,
            whole: der.get(..der.len() - rest.len())?,
        })
    }

    pub(in crate::images) fn children(self) -> Option<Vec<Self>> {
        let (mut rest, mut children) = (self.content, Vec::new());
        while !rest.is_empty() && children.len() < MAX_ELEMENTS {
            let child = Self::first(rest)?;
            rest = rest.get(child.whole.len()..)?;
            children.push(child);
        }
        rest.is_empty().then_some(children)
    }
}

pub(in crate::images) fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let mut length = content.len().to_be_bytes().to_vec();
    let zeros = length.iter().take_while(|byte| **byte == 0).count();
    length.drain(..zeros.min(length.len() - 1));
    if content.len() > 127 {
        length.insert(0, 0x80 | length.len() as u8);
    }
    [&[tag], length.as_slice(), content].concat()
}
