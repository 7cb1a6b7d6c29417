//! A certificate transparency log's signature inside a certificate (RFC 6962, section 3.2).

use jiff::Timestamp;
use sigstore_verify::crypto::sha256;
use x509_parser::prelude::{ParsedExtension, SignedCertificateTimestamp};

use super::Refusal;
use super::certificate::{Certificate, UNREADABLE};
use super::encoding::{Element, SEQUENCE, der};
use super::root::Logs;

const SCT_LIST: &[u8] = b"\x06\x0a\x2b\x06\x01\x04\x01\xd6\x79\x02\x04\x02";
const EXTENSIONS: u8 = 0xa3;

/// `path` starts at the signer's certificate.
pub(super) fn verify(path: &[&Certificate], logs: &Logs) -> Result<(), Refusal> {
    let leaf = path.first().ok_or(UNREADABLE)?.parsed()?;
    let listed = leaf
        .extensions()
        .iter()
        .find_map(|it| match it.parsed_extension() {
            ParsedExtension::SCT(listed) => Some(listed),
            _ => None,
        });
    let listed = listed.ok_or(
        "its certificate has no SCT; to accept that, set ctlog.ignoreSCT \
         (ctlog.insecureIgnoreSCT in an ImageValidatingPolicy)",
    )?;
    let issuer = path
        .get(1)
        .ok_or("its SCT cannot be checked without its certificate's issuer")?;
    let issuer = sha256(issuer.parsed()?.public_key().raw);
    let logged = without_scts(leaf.tbs_certificate.as_ref()).ok_or(UNREADABLE)?;
    let is_trusted = |sct: &SignedCertificateTimestamp<'_>| {
        let [_, length @ ..] = u32::try_from(logged.len()).ok()?.to_be_bytes();
        let message = [
            &[sct.version.0, 0][..],
            &sct.timestamp.to_be_bytes(),
            &[0, 1],
            issuer.as_slice(),
            &length,
            &logged,
            &u16::try_from(sct.extensions.0.len()).ok()?.to_be_bytes(),
            sct.extensions.0,
        ];
        let time = Timestamp::from_millisecond(sct.timestamp.try_into().ok()?).ok()?;
        (logs.signed(&message.concat(), sct.signature.data, Some(time))).then_some(())
    };
    (listed.iter().find_map(is_trusted)).ok_or("its certificate's SCT is not from a trusted log")
}

/// The log signed the certificate before the SCT joined it.
fn without_scts(certificate: &[u8]) -> Option<Vec<u8>> {
    let mut fields = Element::first(certificate)?.children()?;
    let extensions = fields.pop().filter(|last| last.tag == EXTENSIONS)?;
    let mut extensions = Element::first(extensions.content)?.children()?;
    extensions.retain(|extension| !extension.content.starts_with(SCT_LIST));
    let joined = |all: &[Element<'_>]| all.iter().flat_map(|it| it.whole).copied().collect();
    let (fields, extensions): (Vec<u8>, Vec<u8>) = (joined(&fields), joined(&extensions));
    let extensions = der(EXTENSIONS, &der(SEQUENCE, &extensions));
    Some(der(SEQUENCE, &[fields, extensions].concat()))
}
