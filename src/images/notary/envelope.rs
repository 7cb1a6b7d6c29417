//! Notary's two envelopes, flattened JWS and COSE_Sign1, read into one form.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ciborium::Value as Cbor;
use jiff::Timestamp;
use serde::Deserialize;

use crate::images::cosign::Refusal;
use crate::images::cosign::encoding::base64;

pub(super) const SIGNING_SCHEME: &str = "io.cncf.notary.signingScheme";
pub(super) const EXPIRY: &str = "io.cncf.notary.expiry";
const MAX_BYTES: usize = 1024 * 1024;
const MAX_DEPTH: usize = 16;

pub(super) struct Envelope {
    pub(super) protected: Protected,
    pub(super) payload: Vec<u8>,
    /// What the signature is of: the protected header and the payload.
    pub(super) message: Vec<u8>,
    pub(super) signature: Vec<u8>,
    pub(super) chain: Vec<Option<Vec<u8>>>,
    pub(super) timestamp: Option<Vec<u8>>,
}

#[derive(Deserialize)]
pub(super) struct Protected {
    pub(super) alg: String,
    pub(super) cty: String,
    pub(super) crit: Vec<String>,
    #[serde(rename = "io.cncf.notary.signingScheme")]
    pub(super) signing_scheme: String,
    #[serde(rename = "io.cncf.notary.expiry")]
    expiry: Option<String>,
}

impl Protected {
    pub(super) fn expiry(&self) -> Result<Option<Timestamp>, Refusal> {
        let expiry = self.expiry.as_deref().map(str::parse).transpose();
        expiry.map_err(|_| "its expiry cannot be read")
    }
}

impl Envelope {
    pub(super) fn parse(bytes: &[u8], media_type: &str) -> Result<Self, Refusal> {
        match media_type {
            _ if bytes.len() > MAX_BYTES => Err("its envelope is larger than 1 MiB"),
            "application/jose+json" => {
                jws(bytes).ok_or("it cannot be read as a Notary JWS envelope")
            }
            "application/cose" => cose(bytes).ok_or("it cannot be read as a Notary COSE envelope"),
            _ => Err("its envelope is neither JWS nor COSE"),
        }
    }
}

fn jws(bytes: &[u8]) -> Option<Envelope> {
    #[derive(Deserialize)]
    struct Jws {
        protected: String,
        payload: String,
        signature: String,
        header: Header,
    }
    #[derive(Deserialize)]
    struct Header {
        x5c: Vec<String>,
        #[serde(rename = "io.cncf.notary.timestampSignature")]
        timestamp: Option<String>,
    }
    let jws: Jws = serde_json::from_slice(bytes).ok()?;
    let decode = |text: &str| URL_SAFE_NO_PAD.decode(text).ok();
    Some(Envelope {
        protected: serde_json::from_slice(&decode(&jws.protected)?).ok()?,
        payload: decode(&jws.payload)?,
        message: format!("{}.{}", jws.protected, jws.payload).into_bytes(),
        signature: decode(&jws.signature)?,
        chain: jws.header.x5c.iter().map(|text| base64(text)).collect(),
        timestamp: jws.header.timestamp.as_deref().and_then(base64),
    })
}

/// The numbers are those of RFC 9052, 9053, 8230 and 9360.
fn cose(bytes: &[u8]) -> Option<Envelope> {
    let read = |bytes: &[u8]| {
        ciborium::de::from_reader_with_recursion_limit::<Cbor, _>(bytes, MAX_DEPTH).ok()
    };
    let (18, parts) = read(bytes)?.into_tag().ok()? else {
        return None;
    };
    let [protected, unprotected, payload, signature] = parts.into_array().ok()?.try_into().ok()?;
    let header = read(protected.as_bytes()?)?;
    let text = |value: &Cbor| value.as_text().map(str::to_owned);
    let alg = match i128::from(field(&header, 1)?.as_integer()?) {
        -7 => "ES256",
        -35 => "ES384",
        -36 => "ES512",
        -37 => "PS256",
        -38 => "PS384",
        -39 => "PS512",
        _ => "",
    };
    // What cannot be read becomes empty, which is refused later.
    let expiry = field(&header, EXPIRY).map(|value| {
        let seconds = value
            .as_tag()
            .filter(|(tag, _)| *tag == 1)?
            .1
            .as_integer()?;
        Some(
            Timestamp::from_second(seconds.try_into().ok()?)
                .ok()?
                .to_string(),
        )
    });
    let crit = field(&header, 2)?.as_array()?.iter();
    let chain = match field(&unprotected, 33)? {
        Cbor::Array(chain) => chain.as_slice(),
        single => std::slice::from_ref(single),
    };
    let timestamp = field(&unprotected, "io.cncf.notary.timestampSignature");
    let signed = vec![
        "Signature1".into(),
        protected,
        Cbor::Bytes(Vec::new()),
        payload.clone(),
    ];
    let mut message = Vec::new();
    ciborium::into_writer(&Cbor::Array(signed), &mut message).ok()?;
    Some(Envelope {
        protected: Protected {
            alg: alg.to_owned(),
            cty: text(field(&header, 3)?)?,
            crit: crit.map(|name| text(name).unwrap_or_default()).collect(),
            signing_scheme: text(field(&header, SIGNING_SCHEME)?)?,
            expiry: expiry.map(Option::unwrap_or_default),
        },
        payload: payload.into_bytes().ok()?,
        message,
        signature: signature.into_bytes().ok()?,
        chain: chain.iter().map(|it| it.as_bytes().cloned()).collect(),
        timestamp: timestamp.and_then(Cbor::as_bytes).cloned(),
    })
}

fn field(map: &Cbor, label: impl Into<Cbor>) -> Option<&Cbor> {
    let label = label.into();
    let (_, value) = map.as_map()?.iter().find(|(name, _)| *name == label)?;
    Some(value)
}
