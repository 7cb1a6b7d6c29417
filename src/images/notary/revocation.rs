//! Whether a certificate is on its issuer's revocation list.

use jiff::Timestamp;
use x509_parser::oid_registry::{
    OID_PKIX_AUTHORITY_INFO_ACCESS, OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
};
use x509_parser::prelude::{
    CertificateRevocationList, DistributionPointName, FromDer as _, GeneralName, ParsedExtension,
};

use crate::images::cosign::Refusal;
use crate::images::cosign::certificate::Certificate;
use crate::images::cosign::encoding::Element;

const OCSP: &str = "1.3.6.1.5.5.7.48.1";
const UNREADABLE: Refusal = "its certificate's revocation list cannot be read";

/// A certificate that counts only once a list from one of `urls` has passed `check`.
pub(in crate::images) struct Revocation {
    pub(in crate::images) urls: Vec<String>,
    certificate: Certificate,
    issuer: Certificate,
}

impl Revocation {
    /// `None` if the certificate names no way to revoke it.
    pub(super) fn of(
        certificate: &Certificate,
        issuer: &Certificate,
    ) -> Result<Option<Self>, Refusal> {
        let (mut urls, mut unchecked) = (Vec::new(), None);
        for extension in certificate.parsed()?.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::CRLDistributionPoints(points) => {
                    let names = points
                        .iter()
                        .filter_map(|it| it.distribution_point.as_ref());
                    urls.extend(names.flat_map(addresses));
                    unchecked =
                        Some("its certificate names a revocation list with no HTTP address");
                }
                ParsedExtension::AuthorityInfoAccess(access)
                    if access
                        .iter()
                        .any(|it| it.access_method.to_id_string() == OCSP) =>
                {
                    unchecked.get_or_insert(
                        "its certificate names an OCSP responder and no revocation list, and only lists are checked",
                    );
                }
                ParsedExtension::ParseError { .. }
                    if [
                        OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
                        OID_PKIX_AUTHORITY_INFO_ACCESS,
                    ]
                    .contains(&extension.oid) =>
                {
                    unchecked.get_or_insert("its certificate has an extension that cannot be read");
                }
                _ => {}
            }
        }
        if urls.is_empty() {
            return unchecked.map_or(Ok(None), Err);
        }
        Ok(Some(Self {
            urls,
            certificate: certificate.clone(),
            issuer: issuer.clone(),
        }))
    }

    /// `crl` is DER.
    pub(in crate::images) fn check(&self, crl: &[u8]) -> Result<(), String> {
        let (certificate, issuer) = (self.certificate.parsed()?, self.issuer.parsed()?);
        let foreign = "its certificate's revocation list is not from the certificate's issuer";
        // First, since a parsed list takes far more memory than its bytes.
        if !self.issuer_signed(crl).ok_or(UNREADABLE)? {
            return Err(foreign.into());
        }
        let (_, list) = CertificateRevocationList::from_der(crl).map_err(|_| UNREADABLE)?;
        let usage = issuer.key_usage();
        if list.issuer().as_raw() != certificate.issuer().as_raw()
            || !usage.is_ok_and(|bits| bits.is_none_or(|bits| bits.value.crl_sign()))
        {
            return Err(foreign.into());
        }
        if (list.iter_revoked_certificates()).any(|it| *it.serial() == certificate.serial) {
            return Err("a certificate of its chain is revoked".into());
        }
        let now = Timestamp::now().as_second();
        if list.next_update().is_none_or(|next| next.timestamp() < now) {
            return Err("its certificate's revocation list is out of date".into());
        }
        // A delta, or a list for other certificates, is silent about this one.
        let covers = list
            .extensions()
            .iter()
            .all(|it| match it.parsed_extension() {
                ParsedExtension::IssuingDistributionPoint(scope) => {
                    let for_others = match certificate.is_ca() {
                        true => scope.only_contains_user_certs,
                        false => scope.only_contains_ca_certs,
                    };
                    let place = scope.distribution_point.as_ref();
                    !(for_others
                        || scope.only_contains_attribute_certs
                        || scope.only_some_reasons.is_some())
                        && place.is_none_or(|it| addresses(it).any(|url| self.urls.contains(&url)))
                }
                _ => !it.critical,
            });
        if !covers {
            return Err(
                "its certificate's revocation list is partial, or for other certificates".into(),
            );
        }
        Ok(())
    }

    fn issuer_signed(&self, crl: &[u8]) -> Option<bool> {
        let [list, algorithm, signature] = *Element::first(crl)?.children()? else {
            return None;
        };
        let signature = signature.content.strip_prefix(&[0])?;
        let issuer = self.issuer.parsed().ok()?;
        let key = issuer.public_key().raw.into();
        let key = webpki::RawPublicKeyEntity::try_from(&key).ok()?;
        Some(webpki::ALL_VERIFICATION_ALGS.iter().any(|it| {
            it.signature_alg_id().as_ref() == algorithm.content
                && key.verify_signature(*it, list.whole, signature).is_ok()
        }))
    }
}

fn addresses(name: &DistributionPointName<'_>) -> impl Iterator<Item = String> {
    let names = match name {
        DistributionPointName::FullName(names) => names.as_slice(),
        DistributionPointName::NameRelativeToCRLIssuer(_) => &[],
    };
    names.iter().filter_map(|name| match name {
        GeneralName::URI(url) if url.starts_with("http") => Some((*url).to_owned()),
        _ => None,
    })
}
