//! RFC 3161 timestamps. sigstore-verify reads only those of an ECDSA authority whose own
//! certificate is configured, while public authorities use RSA and publish just a root.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::Refusal;
use super::certificate::{Authority, Certificate, Usage};
use super::encoding::{Element, SEQUENCE, der};
use super::key::Message;
use crate::k8s::image::signatures::HashAlgorithm;

const TST_INFO: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x10\x01\x04";
const CONTENT_TYPE: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x03";
const MESSAGE_DIGEST: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x04";
const SHA2: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02";
const MAX_BYTES: usize = 64 * 1024;
const CLOCK_SKEW_SECONDS: i64 = 300;

/// When a trusted authority saw `stamped`. The token may still be inside the authority's response.
pub(in crate::images) fn verify(
    token: &[u8],
    stamped: &[u8],
    authorities: &[Authority],
) -> Result<Timestamp, Refusal> {
    let token = Token::parse(token).ok_or("its timestamp cannot be read")?;
    if !Message::Bytes(stamped).hashes_to(token.imprint) {
        return Err("its timestamp is of another signature");
    }
    if is_in_the_future(token.time) {
        return Err("its timestamp is in the future");
    }
    let trusted = authorities.iter().any(|it| token.is_from(it));
    trusted
        .then_some(token.time)
        .ok_or("its timestamp is not from a trusted authority")
}

pub(super) fn is_in_the_future(time: Timestamp) -> bool {
    time.as_second() > Timestamp::now().as_second() + CLOCK_SKEW_SECONDS
}

struct Token<'a> {
    time: Timestamp,
    imprint: &'a [u8],
    certificates: Vec<Certificate>,
    /// They hold the digest of the time and the imprint.
    attributes: Vec<u8>,
    hash: HashAlgorithm,
    signature: &'a [u8],
}

impl<'a> Token<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        (bytes.len() <= MAX_BYTES).then_some(())?;
        let mut content_info = Element::first(bytes)?.children()?;
        if content_info.first()?.tag == SEQUENCE {
            content_info = content_info.get(1)?.children()?;
        }
        let signed_data = Element::first(content_info.get(1)?.content)?.children()?;
        let [_, _, content, optional @ .., signers] = signed_data.as_slice() else {
            return None;
        };
        let info = Element::first(content.children()?.get(1)?.content)?.content;
        let [_, _, imprint, _, time, ..] = *Element::first(info)?.children()? else {
            return None;
        };
        let signer = Element::first(signers.content)?.children()?;
        let [_, _, hash, attributes, _, signature, ..] = *signer else {
            return None;
        };
        let attribute = |oid: &[u8]| {
            attributes.children()?.into_iter().find_map(|each| {
                let [name, values] = *each.children()? else {
                    return None;
                };
                (name.content == oid).then_some(Element::first(values.content)?.content)
            })
        };
        let covered = attribute(CONTENT_TYPE)? == TST_INFO
            && Message::Bytes(info).hashes_to(attribute(MESSAGE_DIGEST)?);
        let embedded = optional.iter().filter(|field| field.tag == 0xa0);
        let embedded = embedded.filter_map(|field| field.children()).flatten();
        let embedded = embedded.filter(|it| it.tag == SEQUENCE);
        let time = DateTime::strptime("%Y%m%d%H%M%S", time.content.get(..14)?).ok()?;
        covered.then_some(Self {
            time: Offset::UTC.to_timestamp(time).ok()?,
            imprint: imprint.children()?.get(1)?.content,
            certificates: Certificate::carried(embedded.map(|it| Some(it.whole))).ok()?,
            attributes: der(0x31, attributes.content),
            hash: match Element::first(hash.content)?.content.strip_prefix(SHA2)? {
                [1] => HashAlgorithm::Sha256,
                [2] => HashAlgorithm::Sha384,
                [3] => HashAlgorithm::Sha512,
                _ => return None,
            },
            signature: signature.content,
        })
    }

    fn is_from(&self, authority: &Authority) -> bool {
        let roots: Vec<_> = authority.at(self.time).collect();
        let embedded: Vec<_> = self.certificates.iter().collect();
        let stamps = |it: &&&Certificate| {
            it.allows(Usage::TimeStamping) && it.parsed().is_ok_and(|parsed| !parsed.is_ca())
        };
        // A chain that names its signer trusts no other under the same root.
        let named = roots.iter().any(|it| stamps(&it));
        let signers = if named { &roots } else { &embedded };
        signers.iter().filter(stamps).any(|signer| {
            let message = Message::Bytes(&self.attributes);
            let key = signer.key();
            key.is_ok_and(|key| key.signed(message, self.signature, self.hash))
                && (signer.path(&roots, &embedded, self.time, Usage::TimeStamping)).is_ok()
        })
    }
}
