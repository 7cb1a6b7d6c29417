//! ImageValidatingPolicy.

use globset::GlobMatcher;
use serde_json::{Value, json};

use super::{CelCheck, Program};
use crate::expr::cel::{Access, Expression, Global, Node as CelNode, Type};
use crate::k8s::image::signatures::CosignFormat;
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::k8s::pointer::{items, text};
use crate::policy::diagnostic::suggestion;
use crate::policy::images::{
    Attestor, Comparison, DigestChecks, Expected, IdentitySpec, LogSpec, SecretName, Setting,
    SignerSpec,
};
use crate::policy::reader::{Node, PolicyReader};

pub(super) const FIELDS: [&str; 8] = [
    "validations",
    "validationActions",
    "images",
    "matchImageReferences",
    "attestors",
    "attestations",
    "credentials",
    "validationConfigurations",
];

pub(crate) struct ImagePolicy {
    pub(crate) check: CelCheck,
    /// The lists in `images` beside those of a Pod's containers.
    pub(crate) extractors: Vec<(String, Expression)>,
    /// Any one must hold, if there are any.
    pub(crate) references: Vec<ImageReference>,
    pub(crate) attestors: Vec<Attestor>,
    pub(crate) attestations: Vec<AttestationType>,
    pub(crate) secrets: Vec<SecretName>,
    pub(crate) digests: DigestChecks,
}

pub(crate) enum ImageReference {
    Glob(GlobMatcher),
    /// On the variable `ref`.
    Expression(Expression),
}

pub(crate) struct AttestationType {
    pub(crate) name: String,
    pub(crate) kind: String,
    /// A `referrer`, which goes with Notary. Otherwise it is `intoto`, which goes with cosign.
    pub(crate) is_referrer: bool,
}

impl ImagePolicy {
    /// Those that are not the check's own.
    pub(crate) fn expressions(&self) -> Vec<&Expression> {
        let mut all = Vec::from_iter(self.extractors.iter().map(|(_, it)| it));
        all.extend(self.references.iter().filter_map(|it| match it {
            ImageReference::Expression(expression) => Some(expression),
            ImageReference::Glob(_) => None,
        }));
        let settings = self.attestors.iter().flat_map(Attestor::settings);
        all.extend(settings.filter_map(|it| match it {
            Setting::Cel(expression) => Some(expression),
            Setting::Literal(_) | Setting::Template(_) => None,
        }));
        all
    }
}

impl PolicyReader {
    pub(super) fn image_policy(&mut self, spec: &Node) -> ImagePolicy {
        let mut program = self.kyverno_program();
        self.cel_conditions(&mut program, spec, "matchConditions");
        let mut names = CONTAINER_LISTS.to_vec();
        let extractors = self.each(spec, "images", |reader, item| {
            reader.fields(item, &["name", "expression"]);
            let name = reader.required_text(item, "name")?;
            names.push(name);
            reader.required(item, "expression")?;
            let expression = reader.cel(&program, item, "expression", Type::List)?;
            Some((name.to_owned(), expression))
        });
        program.environment.offer(Global::Ref);
        let references = self.each(spec, "matchImageReferences", |reader, item| {
            reader.as_image_reference(&program, item)
        });
        program.environment.offer(Global::Images);
        for key in ["attestors", "attestations"] {
            let all = items(spec.value, &format!("/{key}")).iter();
            let named = all.map(|it| (text(it, "/name"), json!({"name": text(it, "/name")})));
            let named = Value::from_iter(named);
            if named.as_object().map(|it| it.len())
                != Some(items(spec.value, &format!("/{key}")).len())
            {
                self.broken(&spec.path_to(key), "two of them have the same name");
            }
            program.environment.define(key, named);
        }
        let check = self.check_in(program, spec);
        for (index, validation) in check.validations.iter().enumerate() {
            let field = spec.path_to(&format!("validations[{index}].expression"));
            self.check_names(&field, validation.expression.tree(), &names);
        }
        let attestors = self.each(spec, "attestors", |reader, item| {
            reader.as_cel_attestor(&check.program, item)
        });
        let (nothing, key) = (json!({}), "validationConfigurations");
        let digests = self.section(spec, key, &DigestChecks::FIELDS);
        ImagePolicy {
            check,
            extractors,
            references,
            attestors,
            attestations: self.each(spec, "attestations", Self::as_attestation_type),
            secrets: self.registry_credentials(spec, "credentials"),
            digests: self.digest_checks(&digests.unwrap_or_else(|| spec.child(key, &nothing))),
        }
    }

    /// A misspelt attestor, attestation or list would fail every write that has such an image.
    fn check_names(&mut self, field: &str, node: &CelNode, lists: &[&str]) {
        if let CelNode::Select(holder, name, Access::Required) = node {
            let known = match &**holder {
                CelNode::Global(Global::Images) => Some(lists.to_vec()),
                CelNode::Constant(Value::Object(all)) => Some(all.keys().map(|it| &**it).collect()),
                _ => None,
            };
            if let Some(known) = known.filter(|known| !known.contains(&&**name)) {
                let fix = suggestion(name, &known);
                self.broken(field, format!("`{name}` is not declared; {fix}"));
            }
        }
        for operand in node.operands() {
            self.check_names(field, operand, lists);
        }
    }

    fn as_image_reference(&mut self, program: &Program, node: &Node) -> Option<ImageReference> {
        match self.one_of(node, &["glob", "expression"], &[])? {
            ("glob", found) => {
                let glob = globset::Glob::new(self.as_text(&found)?);
                let glob = self.parsed(&found.path, glob)?;
                Some(ImageReference::Glob(glob.compile_matcher()))
            }
            (key, _) => (self.cel(program, node, key, Type::Bool)).map(ImageReference::Expression),
        }
    }

    fn as_attestation_type(&mut self, node: &Node) -> Option<AttestationType> {
        let (key, found) = self.one_of(node, &["intoto", "referrer"], &["name"])?;
        self.fields(&found, &["type"]);
        Some(AttestationType {
            name: self.required_text(node, "name")?.to_owned(),
            kind: self.required_text(&found, "type")?.to_owned(),
            is_referrer: key == "referrer",
        })
    }

    fn as_cel_attestor(&mut self, program: &Program, node: &Node) -> Option<Attestor> {
        let name = self.required_text(node, "name")?.to_owned();
        let new = |signer| Attestor::new(name, signer, CosignFormat::Detected);
        let cosign = match self.one_of(node, &["cosign", "notary"], &["name"])? {
            ("cosign", found) => found,
            (_, notary) => {
                self.fields(&notary, &["certs", "tsaCerts"]);
                let Some(certs) = self.computed(program, &notary, "certs") else {
                    return self.missing(&notary, "`certs` is required");
                };
                let (certs, tsa_certs) = (vec![certs], self.computed(program, &notary, "tsaCerts"));
                return Some(new(SignerSpec::Notary { certs, tsa_certs }));
            }
        };
        let others = ["ctlog", "source", "annotations", "tuf", "trustedRoot"];
        if let Some(found) = cosign.filled("tuf") {
            let message = "kubegate cannot run `tuf`, as it calls no Sigstore host; give that mirror's trusted_root.json as `trustedRoot`";
            self.broken(&found.path, message);
        }
        let mut attestor =
            match self.one_of(&cosign, &["key", "certificate", "keyless"], &others)? {
                ("key", key) => {
                    self.fields(&key, &["data", "expression", "kms", "hashAlgorithm"]);
                    let signer = match self.cel(program, &key, "expression", Type::String) {
                        Some(expression) => SignerSpec::Keys(Setting::Cel(expression)),
                        None => self.keys(&key, "data")?,
                    };
                    let hash = self.hash_algorithm(&key, "hashAlgorithm");
                    Attestor {
                        hash,
                        ..new(signer)
                    }
                }
                ("certificate", found) => {
                    self.fields(&found, &["cert", "certChain"]);
                    let [cert, chain] =
                        ["cert", "certChain"].map(|it| self.computed(program, &found, it));
                    if cert.is_none() && chain.is_none() {
                        return self.missing(&found, "give `cert` or `certChain`");
                    }
                    new(SignerSpec::Certificate { cert, chain })
                }
                (_, keyless) => {
                    self.fields(&keyless, &["identities", "roots", "additionalExtensions"]);
                    let identities = self.each(&keyless, "identities", |reader, item| {
                        reader.as_identity(program, item)
                    });
                    if identities.is_empty() {
                        return self.missing(&keyless, "no signer is named; add `identities`");
                    }
                    let roots = self.setting(&keyless, "roots");
                    Attestor {
                        identities,
                        extensions: self.extensions(&keyless),
                        ..new(SignerSpec::Keyless { roots })
                    }
                }
            };
        attestor.log = self.cel_log(&cosign);
        attestor.log.trusted_root = self.computed(program, &cosign, "trustedRoot");
        attestor.annotations = self.setting_map(&cosign, "annotations");
        let known = ["repository", "tagPrefix", "PullSecrets"];
        if let Some(source) = self.section(&cosign, "source", &known) {
            attestor.repository = self.setting(&source, "repository");
            attestor.tag_prefix = self.text(&source, "tagPrefix").unwrap_or("").to_owned();
            attestor.secrets = self.each(&source, "PullSecrets", |reader, item| {
                reader.fields(item, &["name"]);
                reader.as_secret_name(&item.filled("name")?)
            });
        }
        Some(attestor)
    }

    fn as_identity(&mut self, program: &Program, node: &Node) -> Option<IdentitySpec> {
        let known = ["subject", "issuer", "subjectRegExp", "issuerRegExp"];
        self.fields(node, &[&known[..], &["subjectExpression"]].concat());
        let [mut subject, issuer] = ["subject", "issuer"].map(|key| {
            let regex = self.expected(node, &format!("{key}RegExp"), Comparison::Regex);
            let exact = self.expected(node, key, Comparison::Exact);
            Vec::from_iter(exact.into_iter().chain(regex))
        });
        let computed = self.cel(program, node, "subjectExpression", Type::String);
        subject.extend(computed.map(|expression| Expected {
            comparison: Comparison::Regex,
            text: Setting::Cel(expression),
        }));
        if subject.is_empty() || issuer.is_empty() {
            return self.missing(node, "an identity needs a subject and an issuer");
        }
        Some(IdentitySpec { subject, issuer })
    }

    fn cel_log(&mut self, cosign: &Node) -> LogSpec {
        let keys = ["rekorPubKey", "ctLogPubKey", "tsaCertChain"];
        let flags = ["insecureIgnoreTlog", "insecureIgnoreSCT"];
        let known = [&keys[..], &flags, &["url"]].concat();
        let Some(node) = self.section(cosign, "ctlog", &known) else {
            return LogSpec::default();
        };
        let [rekor_keys, ctlog_keys, tsa_chain] = keys.map(|key| self.setting(&node, key));
        let [ignores_tlog, ignores_sct] = flags.map(|key| self.flag(&node, key) == Some(true));
        LogSpec {
            ignores_tlog,
            ignores_sct,
            rekor_keys,
            ctlog_keys,
            tsa_chain,
            trusted_root: None,
        }
    }

    /// A `value` or an `expression`.
    fn computed(&mut self, program: &Program, parent: &Node, key: &str) -> Option<Setting> {
        let node = parent.filled(key)?;
        match self.one_of(&node, &["value", "expression"], &[])? {
            ("value", _) => self.setting(&node, "value"),
            (key, _) => self
                .cel(program, &node, key, Type::String)
                .map(Setting::Cel),
        }
    }
}
