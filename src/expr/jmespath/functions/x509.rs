//! Certificates and signing requests, under the field names of Go's `crypto/x509`.

use std::net::IpAddr;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use x509_parser::{
    asn1_rs::Oid, certification_request::X509CertificationRequest,
    cri_attributes::ParsedCriAttribute, num_bigint::BigUint, pem::parse_x509_pem, prelude::*,
    public_key::PublicKey,
};

use super::{Arguments, CallResult, Function, refusal};
use crate::expr::time::Time;

/// Writing a number in decimal takes quadratic time, so the whole structure is kept small.
const MAX_DER_BYTES: usize = 64 << 10;

pub(super) const FUNCTIONS: &[Function] = &[Function::new("x509_decode", 1, decode)];

fn decode<'a>(call: &Arguments<'_, 'a>) -> CallResult<'a> {
    let (_, pem) = parse_x509_pem(call.string(0)?.trim().as_bytes())
        .map_err(|_| refusal("the string is not PEM"))?;
    let der = pem.contents.as_slice();
    if der.len() > MAX_DER_BYTES {
        return Err(refusal(format!(
            "the PEM block is larger than the limit of {} KiB",
            MAX_DER_BYTES >> 10
        )));
    }
    call.budget.spend_items(8 * der.len())?;
    let decoded = if let Ok((_, parsed)) = X509Certificate::from_der(der) {
        certificate(&parsed)
    } else if let Ok((_, parsed)) = X509CertificationRequest::from_der(der) {
        request(&parsed)
    } else {
        return Err(refusal(
            "the PEM block is neither a certificate nor a certificate request",
        ));
    };
    let mut decoded = decoded.ok_or_else(|| refusal("only RSA keys are supported"))?;
    extend(&mut decoded, json!({"Raw": bytes(der)}));
    Ok(decoded.into())
}

fn certificate(certificate: &X509Certificate<'_>) -> Option<Value> {
    let time = |time: ASN1Time| Time::from_epoch(time.timestamp()).map(|time| time.to_string());
    let mut fields = common(
        certificate.subject(),
        certificate.public_key(),
        certificate.extensions(),
    )?;
    let own = json!({
        "RawTBSCertificate": bytes(certificate.tbs_certificate.as_ref()),
        "RawIssuer": bytes(certificate.issuer().as_raw()),
        "Signature": bytes(&certificate.signature_value.data),
        "SignatureAlgorithm": signature_algorithm(&certificate.signature_algorithm),
        "Version": certificate.version().0.saturating_add(1),
        "SerialNumber": serde_json::from_str::<Value>(&certificate.serial.to_string()).ok(),
        "Issuer": name(certificate.issuer()),
        "NotBefore": time(certificate.validity().not_before),
        "NotAfter": time(certificate.validity().not_after),
        "KeyUsage": 0, "ExtKeyUsage": null, "UnknownExtKeyUsage": null,
        "BasicConstraintsValid": false, "IsCA": false, "MaxPathLen": 0, "MaxPathLenZero": false,
        "SubjectKeyId": null, "AuthorityKeyId": null, "OCSPServer": null, "IssuingCertificateURL": null,
        "CRLDistributionPoints": null, "PolicyIdentifiers": null,
        "PermittedDNSDomains": null, "ExcludedDNSDomains": null,
    });
    extend(&mut fields, own);
    for extension in certificate.extensions() {
        extend(&mut fields, extension_fields(extension.parsed_extension()));
    }
    Some(fields)
}

fn request(request: &X509CertificationRequest<'_>) -> Option<Value> {
    let info = &request.certification_request_info;
    let mut attributes = info.iter_attributes().map(|it| it.parsed_attribute());
    let extensions = attributes.find_map(|attribute| match attribute {
        ParsedCriAttribute::ExtensionRequest(request) => Some(request.extensions.as_slice()),
        _ => None,
    });
    let mut fields = common(
        &info.subject,
        &info.subject_pki,
        extensions.unwrap_or_default(),
    )?;
    let own = json!({
        "RawTBSCertificateRequest": bytes(info.raw),
        "Signature": bytes(&request.signature_value.data),
        "SignatureAlgorithm": signature_algorithm(&request.signature_algorithm),
        "Version": info.version.0,
    });
    extend(&mut fields, own);
    Some(fields)
}

/// The fields that certificates and requests share. `None` for a key that is not RSA.
fn common(
    subject: &X509Name<'_>,
    key: &SubjectPublicKeyInfo<'_>,
    extensions: &[X509Extension<'_>],
) -> Option<Value> {
    let Ok(PublicKey::RSA(rsa)) = key.parsed() else {
        return None;
    };
    let names = || {
        let lists = extensions
            .iter()
            .filter_map(|extension| match extension.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(names) => Some(&names.general_names),
                _ => None,
            });
        lists.flatten()
    };
    let emails = names().filter_map(|name| match name {
        GeneralName::RFC822Name(address) => Some(*address),
        _ => None,
    });
    let extensions = extensions.iter().map(|extension| {
        json!({"Id": arcs(&extension.oid), "Critical": extension.critical, "Value": bytes(extension.value)})
    });
    Some(json!({
        "RawSubject": bytes(subject.as_raw()),
        "RawSubjectPublicKeyInfo": bytes(key.raw),
        "Subject": name(subject),
        "PublicKeyAlgorithm": 1,
        "PublicKey": {"N": BigUint::from_bytes_be(rsa.modulus).to_string(), "E": rsa.try_exponent().ok()},
        "Extensions": list(extensions),
        "ExtraExtensions": null,
        "DNSNames": list(names().filter_map(dns_name)),
        "EmailAddresses": list(emails),
        "IPAddresses": list(names().filter_map(address)),
        "URIs": list(names().filter_map(uri).filter_map(url_fields)),
    }))
}

fn extension_fields(extension: &ParsedExtension<'_>) -> Value {
    match extension {
        ParsedExtension::KeyUsage(usage) => json!({"KeyUsage": usage.flags}),
        ParsedExtension::ExtendedKeyUsage(usage) => {
            let known = [
                (usage.any, 0),
                (usage.server_auth, 1),
                (usage.client_auth, 2),
                (usage.code_signing, 3),
                (usage.email_protection, 4),
                (usage.time_stamping, 8),
                (usage.ocsp_signing, 9),
            ];
            json!({
                "ExtKeyUsage": list(known.into_iter().filter_map(|(set, number)| set.then_some(number))),
                "UnknownExtKeyUsage": list(usage.other.iter().map(arcs)),
            })
        }
        ParsedExtension::BasicConstraints(constraints) => json!({
            "BasicConstraintsValid": true,
            "IsCA": constraints.ca,
            "MaxPathLen": constraints.path_len_constraint.map_or(-1, i64::from),
            "MaxPathLenZero": constraints.path_len_constraint == Some(0),
        }),
        ParsedExtension::SubjectKeyIdentifier(id) => json!({"SubjectKeyId": bytes(id.0)}),
        ParsedExtension::AuthorityKeyIdentifier(authority) => {
            json!({"AuthorityKeyId": authority.key_identifier.as_ref().map(|id| bytes(id.0))})
        }
        ParsedExtension::AuthorityInfoAccess(access) => {
            let locations = |method: &str| {
                let chosen = access
                    .iter()
                    .filter(|entry| entry.access_method.to_id_string() == method);
                list(chosen.filter_map(|entry| uri(&entry.access_location)))
            };
            json!({"OCSPServer": locations("1.3.6.1.5.5.7.48.1"), "IssuingCertificateURL": locations("1.3.6.1.5.5.7.48.2")})
        }
        ParsedExtension::CRLDistributionPoints(points) => {
            let names = points
                .iter()
                .filter_map(|point| match &point.distribution_point {
                    Some(DistributionPointName::FullName(names)) => Some(names),
                    _ => None,
                });
            json!({"CRLDistributionPoints": list(names.flatten().filter_map(uri))})
        }
        ParsedExtension::CertificatePolicies(policies) => {
            json!({"PolicyIdentifiers": list(policies.iter().map(|policy| arcs(&policy.policy_id)))})
        }
        ParsedExtension::NameConstraints(constraints) => {
            let domains = |trees: &Option<Vec<GeneralSubtree<'_>>>| {
                list(
                    trees
                        .iter()
                        .flatten()
                        .filter_map(|tree| dns_name(&tree.base)),
                )
            };
            json!({
                "PermittedDNSDomains": domains(&constraints.permitted_subtrees),
                "ExcludedDNSDomains": domains(&constraints.excluded_subtrees),
            })
        }
        _ => Value::Null,
    }
}

fn name(name: &X509Name<'_>) -> Value {
    let attribute = |arc: u8| {
        let id = format!("2.5.4.{arc}");
        let chosen = name
            .iter_attributes()
            .filter(move |entry| entry.attr_type().to_id_string() == id);
        chosen.filter_map(|entry| entry.as_str().ok())
    };
    let all = name
        .iter_attributes()
        .map(|entry| json!({"Type": arcs(entry.attr_type()), "Value": entry.as_str().ok()}));
    json!({
        "CommonName": attribute(3).last().unwrap_or_default(),
        "SerialNumber": attribute(5).last().unwrap_or_default(),
        "Country": list(attribute(6)),
        "Locality": list(attribute(7)),
        "Province": list(attribute(8)),
        "StreetAddress": list(attribute(9)),
        "Organization": list(attribute(10)),
        "OrganizationalUnit": list(attribute(11)),
        "PostalCode": list(attribute(17)),
        "Names": list(all),
        "ExtraNames": null,
    })
}

/// Go's number for the algorithm; 0 is unknown.
fn signature_algorithm(algorithm: &AlgorithmIdentifier<'_>) -> u8 {
    match algorithm.algorithm.to_id_string().as_str() {
        "1.2.840.113549.1.1.4" => 2,
        "1.2.840.113549.1.1.5" => 3,
        "1.2.840.113549.1.1.11" => 4,
        "1.2.840.113549.1.1.12" => 5,
        "1.2.840.113549.1.1.13" => 6,
        "1.2.840.10045.4.1" => 9,
        "1.2.840.10045.4.3.2" => 10,
        "1.2.840.10045.4.3.3" => 11,
        "1.2.840.10045.4.3.4" => 12,
        "1.3.101.112" => 16,
        _ => 0,
    }
}

fn dns_name<'n>(name: &GeneralName<'n>) -> Option<&'n str> {
    match name {
        GeneralName::DNSName(name) => Some(name),
        _ => None,
    }
}

fn uri<'n>(name: &GeneralName<'n>) -> Option<&'n str> {
    match name {
        GeneralName::URI(uri) => Some(uri),
        _ => None,
    }
}

fn address(name: &GeneralName<'_>) -> Option<String> {
    let GeneralName::IPAddress(octets) = *name else {
        return None;
    };
    let short = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    let address = short.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from));
    Some(address.ok()?.to_string())
}

fn url_fields(uri: &str) -> Option<Value> {
    let url = url::Url::parse(uri).ok()?;
    let (opaque, path) = if url.cannot_be_a_base() {
        (url.path(), "")
    } else {
        ("", url.path())
    };
    Some(json!({
        "Scheme": url.scheme(), "Opaque": opaque, "Host": url.authority().rsplit('@').next(), "Path": path,
        "RawQuery": url.query().unwrap_or_default(), "Fragment": url.fragment().unwrap_or_default(),
    }))
}

fn arcs(oid: &Oid<'_>) -> Value {
    list(oid.iter().into_iter().flatten())
}

fn bytes(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

/// Go writes a slice that was never added to as null.
fn list(items: impl Iterator<Item = impl Into<Value>>) -> Value {
    let items: Vec<Value> = items.map(Into::into).collect();
    if items.is_empty() {
        Value::Null
    } else {
        items.into()
    }
}

fn extend(fields: &mut Value, more: Value) {
    if let (Value::Object(fields), Value::Object(more)) = (fields, more) {
        fields.extend(more);
    }
}
