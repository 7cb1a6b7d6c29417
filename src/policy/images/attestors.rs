//! Who must have signed. A `verifyImages` entry and a CEL policy compile to the same attestors.

use super::SecretName;
use crate::expr::cel::Expression;
use crate::expr::re2;
use crate::k8s::image::signatures::{CosignFormat, FULCIO_ARC, HashAlgorithm};
use crate::policy::reader::{Node, PolicyReader};
use crate::policy::variables::Text;

/// How deep sets may nest.
const MAX_DEPTH: usize = 8;
/// In the order of their OIDs, from 1.
const EXTENSIONS: [&str; 6] = [
    "oidcIssuer",
    "githubWorkflowTrigger",
    "githubWorkflowSha",
    "githubWorkflowName",
    "githubWorkflowRepository",
    "githubWorkflowRef",
];

/// A string that may be known only for a request.
pub(crate) enum Setting {
    Literal(String),
    Template(Text),
    Cel(Expression),
}

pub(crate) struct AttestorSet {
    /// `None` for all of them.
    pub(crate) count: Option<usize>,
    pub(crate) entries: Vec<AttestorEntry>,
}

pub(crate) enum AttestorEntry {
    One(Box<Attestor>),
    Nested(AttestorSet),
}

pub(crate) struct Attestor {
    /// What messages call it: its place in the entry, or its name.
    pub(crate) name: String,
    pub(crate) signer: SignerSpec,
    pub(crate) format: CosignFormat,
    pub(crate) hash: HashAlgorithm,
    pub(crate) log: LogSpec,
    /// Any one must hold, if there are any.
    pub(crate) identities: Vec<IdentitySpec>,
    /// By OID.
    pub(crate) extensions: Vec<(String, Expected)>,
    pub(crate) annotations: Vec<(String, Setting)>,
    pub(crate) repository: Option<Setting>,
    pub(crate) tag_prefix: String,
    /// For that repository.
    pub(crate) secrets: Vec<SecretName>,
}

pub(crate) enum SignerSpec {
    /// PEM, or `k8s://namespace/name`.
    Keys(Setting),
    Secret {
        namespace: Setting,
        name: Setting,
    },
    Certificate {
        cert: Option<Setting>,
        chain: Option<Setting>,
    },
    Keyless {
        roots: Option<Setting>,
    },
    Notary {
        certs: Vec<Setting>,
        tsa_certs: Option<Setting>,
    },
}

#[derive(Default)]
pub(crate) struct LogSpec {
    pub(crate) ignores_tlog: bool,
    pub(crate) ignores_sct: bool,
    pub(crate) rekor_keys: Option<Setting>,
    pub(crate) ctlog_keys: Option<Setting>,
    pub(crate) tsa_chain: Option<Setting>,
    pub(crate) trusted_root: Option<Setting>,
}

/// Every one of both lists must hold.
pub(crate) struct IdentitySpec {
    pub(crate) subject: Vec<Expected>,
    pub(crate) issuer: Vec<Expected>,
}

pub(crate) struct Expected {
    pub(crate) comparison: Comparison,
    pub(crate) text: Setting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Comparison {
    Exact,
    Glob,
    Regex,
}

impl Attestor {
    pub(in crate::policy) fn new(name: String, signer: SignerSpec, format: CosignFormat) -> Self {
        Self {
            name,
            signer,
            format,
            hash: HashAlgorithm::default(),
            log: LogSpec::default(),
            identities: Vec::new(),
            extensions: Vec::new(),
            annotations: Vec::new(),
            repository: None,
            tag_prefix: String::new(),
            secrets: Vec::new(),
        }
    }

    /// Every string of it that may be computed.
    pub(crate) fn settings(&self) -> Vec<&Setting> {
        let mut all = match &self.signer {
            SignerSpec::Keys(keys) => vec![keys],
            SignerSpec::Secret { namespace, name } => vec![namespace, name],
            SignerSpec::Certificate { cert, chain } => cert.iter().chain(chain).collect(),
            SignerSpec::Keyless { roots } => roots.iter().collect(),
            SignerSpec::Notary { certs, tsa_certs } => certs.iter().chain(tsa_certs).collect(),
        };
        let log = &self.log;
        let optional = [&log.rekor_keys, &log.ctlog_keys, &log.tsa_chain];
        let optional = (optional.into_iter()).chain([&log.trusted_root, &self.repository]);
        all.extend(optional.flatten());
        let identities = self.identities.iter();
        let expected = identities.flat_map(|it| it.subject.iter().chain(&it.issuer));
        let extensions = self.extensions.iter().map(|(_, it)| it);
        all.extend(expected.chain(extensions).map(|it| &it.text));
        all.extend(self.annotations.iter().map(|(_, it)| it));
        all
    }
}

impl AttestorSet {
    /// At any depth.
    pub(crate) fn attestors(&self) -> Vec<&Attestor> {
        let mut all = Vec::new();
        for entry in &self.entries {
            match entry {
                AttestorEntry::One(attestor) => all.push(&**attestor),
                AttestorEntry::Nested(set) => all.extend(set.attestors()),
            }
        }
        all
    }
}

/// What the attestors of one entry have in common.
#[derive(Clone, Copy)]
pub(super) struct Verifier<'n> {
    /// The entry, whose `repository`, `annotations` and `additionalExtensions` bind them all.
    pub(super) entry: &'n Node<'n>,
    /// `None` for Notary.
    pub(super) format: Option<CosignFormat>,
}

impl Verifier<'_> {
    fn name_of(self, node: &Node) -> String {
        let path = &node.path;
        path.strip_prefix(&self.entry.path)
            .unwrap_or(path)
            .to_owned()
    }
}

impl PolicyReader {
    pub(super) fn attestor_sets(&mut self, parent: &Node, by: Verifier) -> Vec<AttestorSet> {
        self.each(parent, "attestors", |reader, item| {
            reader.as_attestor_set(item, &[by.entry], by)
        })
    }

    /// `outer` are the enclosing entries, outermost first.
    fn as_attestor_set(
        &mut self,
        node: &Node,
        outer: &[&Node],
        by: Verifier,
    ) -> Option<AttestorSet> {
        self.fields(node, &["count", "entries"]);
        if outer.len() > MAX_DEPTH {
            return self.invalid(node, format!("attestors nest more than {MAX_DEPTH} deep"));
        }
        let Some(written) = node.filled("entries") else {
            return self.missing(node, "an attestor set needs `entries`");
        };
        let entries = self.each(node, "entries", |it, item| {
            it.as_attestor_entry(item, outer, by)
        });
        let limit = written.value.as_array().map_or(0, Vec::len);
        let count = match node.get("count") {
            None => None,
            Some(found) => match (0..=limit).find(|count| found.value == *count) {
                Some(count) => Some(count).filter(|count| *count > 0),
                None => {
                    let message =
                        format!("`count` must be a number from 1 to {limit}, its entries");
                    return self.invalid(&found, message);
                }
            },
        };
        Some(AttestorSet { count, entries })
    }

    fn as_attestor_entry(
        &mut self,
        node: &Node,
        outer: &[&Node],
        by: Verifier,
    ) -> Option<AttestorEntry> {
        let kinds = ["keys", "certificates", "keyless", "attestor"];
        let others = ["annotations", "repository", "signatureAlgorithm"];
        let (kind, found) = &self.one_of(node, &kinds, &others)?;
        let holders = [outer, &[node]].concat();
        let (own, name): (&[&str], _) = (&["rekor", "ctlog"], by.name_of(found));
        let mut attestor = match (*kind, by.format) {
            ("attestor", _) => {
                return (self.as_attestor_set(found, &holders, by)).map(AttestorEntry::Nested);
            }
            ("certificates", format) => {
                self.fields(found, &[own, &["cert", "certChain"]].concat());
                let [cert, chain] = ["cert", "certChain"].map(|key| self.setting(found, key));
                if cert.is_none() && chain.is_none() {
                    return self.missing(found, "give `cert` or `certChain`");
                }
                let signer = match format {
                    Some(_) => SignerSpec::Certificate { cert, chain },
                    None => SignerSpec::Notary {
                        certs: cert.into_iter().chain(chain).collect(),
                        tsa_certs: (found.get("ctlog"))
                            .and_then(|it| self.setting(&it, "tsaCertChain")),
                    },
                };
                Attestor::new(name, signer, format.unwrap_or(CosignFormat::Tags))
            }
            (_, None) => return self.invalid(found, "Notary takes only `certificates`"),
            ("keys", Some(format)) => {
                let known = ["publicKeys", "secret", "kms", "signatureAlgorithm"];
                self.fields(found, &[own, &known].concat());
                Attestor::new(name, self.keys(found, "publicKeys")?, format)
            }
            (_, Some(format)) => {
                let known = ["roots", "subject", "issuer", "additionalExtensions"];
                let regexes = ["subjectRegExp", "issuerRegExp"];
                self.fields(found, &[own, &known, &regexes].concat());
                if found.filled("roots").is_none() && found.value.pointer("/rekor/url").is_none() {
                    self.refuse_in_cluster(&found.path, "keyless needs `roots` or `rekor.url`");
                }
                self.keyless(name, found, format)?
            }
        };
        // The API server fills the default into both, so the other value is the one that was meant.
        let hashes = [found, node].map(|it| self.hash_algorithm(it, "signatureAlgorithm"));
        let chosen = hashes.into_iter().find(|it| *it != HashAlgorithm::Sha256);
        attestor.hash = chosen.unwrap_or_default();
        attestor.log = self.log(found);
        self.narrow(&mut attestor, &holders);
        Some(AttestorEntry::One(Box::new(attestor)))
    }

    /// The attestor that an entry's deprecated `key`, `issuer`, `subject` and `roots` stand for.
    pub(super) fn deprecated_attestor(&mut self, by: Verifier) -> Option<AttestorSet> {
        let entry = by.entry;
        let mut keys = ["key", "issuer", "subject", "roots"].into_iter();
        let (key, found) = keys.find_map(|key| Some((key, entry.filled(key)?)))?;
        let Some(format) = by.format else {
            return self.invalid(&found, "Notary takes only `certificates`");
        };
        let name = by.name_of(&found);
        let mut attestor = match keys.find_map(|other| entry.filled(other)) {
            Some(other) if key == "key" => {
                return self.invalid(&other, "give either `key` or a keyless identity");
            }
            None if key == "key" => Attestor::new(name, self.keys(entry, key)?, format),
            _ => self.keyless(name, entry, format)?,
        };
        self.narrow(&mut attestor, &[entry]);
        Some(AttestorSet {
            count: None,
            entries: vec![AttestorEntry::One(Box::new(attestor))],
        })
    }

    /// Adds what the enclosing entries demand. The innermost `repository` counts.
    fn narrow(&mut self, attestor: &mut Attestor, holders: &[&Node]) {
        for holder in holders {
            attestor.repository =
                (self.setting(holder, "repository")).or(attestor.repository.take());
            attestor
                .annotations
                .extend(self.setting_map(holder, "annotations"));
            if matches!(
                attestor.signer,
                SignerSpec::Keyless { .. }
                    | SignerSpec::Certificate { .. }
                    | SignerSpec::Notary { .. }
            ) {
                attestor.extensions.extend(self.extensions(holder));
            }
        }
    }

    pub(in crate::policy) fn keys(&mut self, node: &Node, key: &str) -> Option<SignerSpec> {
        if let Some(found) = node.filled(key) {
            let text = self.as_text(&found)?.trim();
            let scheme = text.split_once("://").map(|(scheme, _)| scheme);
            return match scheme.filter(|it| it.chars().all(char::is_alphanumeric)) {
                Some("k8s") => self.setting(node, key).map(SignerSpec::Keys),
                Some(scheme) => self.refuse_kms(&found, scheme),
                None if text.contains("{{") || text.contains("-----BEGIN ") => {
                    self.setting(node, key).map(SignerSpec::Keys)
                }
                None => self.invalid(&found, "expected a PEM public key, or k8s://NAMESPACE/NAME"),
            };
        }
        if let Some(secret) = self.section(node, "secret", &["namespace", "name"]) {
            let [namespace, name] = ["namespace", "name"].map(|key| {
                self.required(&secret, key)?;
                self.setting(&secret, key)
            });
            let (namespace, name) = namespace.zip(name)?;
            return Some(SignerSpec::Secret { namespace, name });
        }
        let Some(found) = node.filled("kms") else {
            return self.missing(node, format!("no key is given; add `{key}`"));
        };
        match self.as_text(&found)?.split("://").next() {
            Some("k8s") => self.setting(node, "kms").map(SignerSpec::Keys),
            scheme => self.refuse_kms(&found, scheme.unwrap_or_default()),
        }
    }

    fn refuse_kms<T>(&mut self, node: &Node, scheme: &str) -> Option<T> {
        let fix = "put the output of `cosign public-key --key` in the policy, or in a Secret";
        let message = format!("kubegate cannot run a key in a KMS (`{scheme}`); {fix}");
        self.invalid(node, message)
    }

    fn keyless(&mut self, name: String, node: &Node, format: CosignFormat) -> Option<Attestor> {
        let is_bundle = format == CosignFormat::Bundles;
        let plain = match is_bundle {
            true => Comparison::Exact,
            false => Comparison::Glob,
        };
        let forms = |reader: &mut Self, key: &str| {
            let regex = reader.expected(node, &format!("{key}RegExp"), Comparison::Regex);
            Vec::from_iter(reader.expected(node, key, plain).into_iter().chain(regex))
        };
        let subjects = forms(self, "subject");
        if subjects.is_empty() || forms(self, "issuer").is_empty() {
            if is_bundle {
                return self.missing(node, "a bundle's signer needs a subject and an issuer");
            }
            let message =
                "without both a subject and an issuer, strangers can get such a certificate";
            self.warn(&node.path, message);
        }
        // Either form of the subject suffices.
        let mut subjects = Vec::from_iter(subjects.into_iter().map(|it| vec![it]));
        subjects.resize_with(subjects.len().max(1), Vec::new);
        let identity = |subject| IdentitySpec {
            subject,
            issuer: forms(self, "issuer"),
        };
        let identities = subjects.into_iter().map(identity).collect();
        let roots = self.setting(node, "roots");
        Some(Attestor {
            identities,
            extensions: self.extensions(node),
            ..Attestor::new(name, SignerSpec::Keyless { roots }, format)
        })
    }

    fn log(&mut self, node: &Node) -> LogSpec {
        let mut log = LogSpec::default();
        if let Some(rekor) = self.section(node, "rekor", &["url", "pubkey", "ignoreTlog"]) {
            log.ignores_tlog = self.flag(&rekor, "ignoreTlog") == Some(true);
            log.rekor_keys = self.setting(&rekor, "pubkey");
        }
        if let Some(ctlog) = self.section(node, "ctlog", &["pubkey", "ignoreSCT", "tsaCertChain"]) {
            log.ignores_sct = self.flag(&ctlog, "ignoreSCT") == Some(true);
            log.ctlog_keys = self.setting(&ctlog, "pubkey");
            log.tsa_chain = self.setting(&ctlog, "tsaCertChain");
        }
        log
    }

    pub(in crate::policy) fn hash_algorithm(&mut self, node: &Node, key: &str) -> HashAlgorithm {
        let choices = [
            ("sha224", HashAlgorithm::Sha224),
            ("sha256", HashAlgorithm::Sha256),
            ("sha384", HashAlgorithm::Sha384),
            ("sha512", HashAlgorithm::Sha512),
        ];
        self.choice(node, key, &choices).unwrap_or_default()
    }

    pub(in crate::policy) fn extensions(&mut self, node: &Node) -> Vec<(String, Expected)> {
        let mut all = Vec::new();
        for (name, text) in self.setting_map(node, "additionalExtensions") {
            let oid = match EXTENSIONS.iter().position(|known| *known == name) {
                Some(position) => format!("{FULCIO_ARC}{}", position + 1),
                None if name.starts_with(FULCIO_ARC) => name,
                None => {
                    let known = EXTENSIONS.join(", ");
                    let message = format!(
                        "unknown extension `{name}`; give an OID of Fulcio's, or one of {known}"
                    );
                    self.broken(&node.path_to("additionalExtensions"), message);
                    continue;
                }
            };
            let comparison = Comparison::Glob;
            all.push((oid, Expected { comparison, text }));
        }
        all
    }

    pub(in crate::policy) fn expected(
        &mut self,
        node: &Node,
        key: &str,
        comparison: Comparison,
    ) -> Option<Expected> {
        let text = self.setting(node, key)?;
        if let (Setting::Literal(pattern), Comparison::Regex) = (&text, comparison) {
            self.parsed(&node.path_to(key), re2::compile(pattern))?;
        }
        Some(Expected { comparison, text })
    }

    pub(in crate::policy) fn setting_map(
        &mut self,
        node: &Node,
        key: &str,
    ) -> Vec<(String, Setting)> {
        let entries = self.entries(node, key).into_iter();
        (entries.filter_map(|(name, value)| Some((name.to_owned(), self.as_setting(&value)?))))
            .collect()
    }

    pub(in crate::policy) fn setting(&mut self, node: &Node, key: &str) -> Option<Setting> {
        self.as_setting(&node.filled(key)?)
    }

    /// Braces mean nothing in a CEL policy.
    fn as_setting(&mut self, node: &Node) -> Option<Setting> {
        if self.key.kind.is_cel() {
            return Some(Setting::Literal(self.as_text(node)?.to_owned()));
        }
        let text = self.as_template(node)?;
        Some(match text.template.as_literal() {
            Some(literal) => Setting::Literal(literal.to_owned()),
            None => Setting::Template(text),
        })
    }
}
