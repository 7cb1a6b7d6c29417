//! Resolves an attestor for one request, and finds the signatures that satisfy it.

use std::borrow::Cow;
use std::sync::Arc;

use regex::Regex;

use super::{Refusal, Registry};
use crate::engine::lookups::Confined;
use crate::engine::run::Run;
use crate::engine::scope::View;
use crate::expr::template::{Form, Part};
use crate::expr::{EvalError, jmespath, re2};
use crate::k8s::image::Image;
use crate::k8s::image::signatures::{
    CosignTrust, Findings, NotaryTrust, SignatureTrust, Signed, Signer, Verification,
};
use crate::k8s::support::one_line;
use crate::policy::{
    Attestor, AttestorEntry, AttestorSet, Comparison, Expected, Setting, SignerSpec, Sources,
};

/// How many different causes one message gives.
const MAX_CAUSES: usize = 3;
const PEM_START: &str = "-----BEGIN ";

/// Works out the strings of an attestor.
pub(in crate::engine) trait Settings {
    fn text<'s>(&'s self, setting: &'s Setting) -> Result<Cow<'s, str>, EvalError>;

    /// The source of a regex, in which `own` gives the meaning of the author's text.
    fn pattern(&self, setting: &Setting, own: fn(&str) -> String) -> Result<String, EvalError> {
        Ok(own(&self.text(setting)?))
    }
}

impl Settings for View<'_> {
    fn text<'s>(&'s self, setting: &'s Setting) -> Result<Cow<'s, str>, EvalError> {
        match setting {
            Setting::Literal(text) => Ok(text.into()),
            Setting::Template(text) => View::text(self, text),
            Setting::Cel(_) => Err(EvalError::Other("CEL is not available here".to_owned())),
        }
    }

    /// Text from the request is never a wildcard or a regex.
    fn pattern(&self, setting: &Setting, own: fn(&str) -> String) -> Result<String, EvalError> {
        let (run, Setting::Template(text)) = (self.run(), setting) else {
            return Ok(own(&Settings::text(self, setting)?));
        };
        let variable = |expression: &jmespath::Expression| {
            let value = expression.evaluate(self, &run.budget);
            let value = value.and_then(|it| it.to_text(&run.budget));
            let (paths, wildcards) = (expression.root_paths(), Vec::new());
            let is_sent = self.provenance(&Sources { paths, wildcards }).request;
            let convert = if is_sent { regex::escape } else { own };
            Ok(convert(&value.map_err(|error| run.censor(error))?))
        };
        let part = |part: &Part| match part {
            Part::Text(text) => Ok(own(text)),
            Part::Variable(expression) => variable(expression),
        };
        match text.template.form() {
            Form::Literal(_) => Ok(own(&View::text(self, text)?)),
            Form::Whole(expression) => variable(expression),
            Form::Joined(parts) => parts.iter().map(part).collect(),
        }
    }
}

/// An attestor with its variables filled in.
pub(in crate::engine) struct ResolvedAttestor<'a> {
    spec: &'a Attestor,
    /// One for each of its keys.
    pub(in crate::engine) trusts: Vec<SignatureTrust>,
    repository: Option<String>,
    /// The subject's patterns and the issuer's.
    identities: Vec<[Vec<Arc<Regex>>; 2]>,
    extensions: Vec<(&'a str, Arc<Regex>)>,
    annotations: Vec<(&'a str, String)>,
}

/// The signatures that satisfy an attestor. There is at least one.
#[derive(Clone)]
pub(in crate::engine) struct Accepted {
    findings: Arc<Findings>,
    positions: Vec<usize>,
}

impl Accepted {
    pub(in crate::engine) fn iter(&self) -> impl Iterator<Item = &Signed> {
        let all = &self.findings.signatures;
        (self.positions.iter()).filter_map(|at| all.get(*at)?.outcome.as_ref().ok())
    }
}

impl<'a> ResolvedAttestor<'a> {
    pub(in crate::engine) fn new(
        spec: &'a Attestor,
        settings: &dyn Settings,
        run: &Run,
    ) -> Result<Self, Refusal> {
        let pattern = |expected: &Expected| {
            let source = match expected.comparison {
                Comparison::Regex => settings.pattern(&expected.text, str::to_owned)?,
                Comparison::Exact => whole(settings.pattern(&expected.text, regex::escape)?),
                Comparison::Glob => whole(settings.pattern(&expected.text, from_glob)?),
            };
            // An empty regex would match everybody.
            if source.is_empty() {
                return Err(Refusal::Failed("an identity's regex is empty".to_owned()));
            }
            Ok(re2::compile_within(&source, &run.budget).map_err(|error| run.censor(error))?)
        };
        let patterns = |all: &[Expected]| all.iter().map(pattern).collect::<Result<_, _>>();
        let mut resolved = Self {
            spec,
            trusts: trusts(spec, settings, run)?,
            repository: filled(settings, spec.repository.as_ref())?,
            identities: Vec::new(),
            extensions: Vec::new(),
            annotations: Vec::new(),
        };
        for identity in &spec.identities {
            (resolved.identities).push([patterns(&identity.subject)?, patterns(&identity.issuer)?]);
        }
        for (oid, expected) in &spec.extensions {
            resolved.extensions.push((oid, pattern(expected)?));
        }
        for (key, value) in &spec.annotations {
            (resolved.annotations).push((key, settings.text(value)?.into_owned()));
        }
        Ok(resolved)
    }

    /// Differs if it would accept other signatures.
    pub(in crate::engine) fn fingerprint(&self) -> String {
        let Self {
            spec: _,
            trusts,
            repository,
            identities,
            extensions,
            annotations,
        } = self;
        format!("{trusts:?} {repository:?} {identities:?} {extensions:?} {annotations:?}")
    }

    /// One signature must satisfy all of the attestor.
    pub(super) fn check(&self, signed: &Signed) -> Result<(), String> {
        let identity = &signed.identity;
        let all_match = |all: &[Arc<Regex>], text: &str| all.iter().all(|it| it.is_match(text));
        let is_named = |[subject, issuer]: &[Vec<Arc<Regex>>; 2]| {
            (subject.is_empty() || identity.subjects.iter().any(|it| all_match(subject, it)))
                && all_match(issuer, &identity.issuer)
        };
        if !self.identities.is_empty() && !self.identities.iter().any(is_named) {
            let [subject, issuer] = [&identity.subjects.join(", "), &identity.issuer];
            let [subject, issuer] = [subject, issuer].map(|it| one_line(it, 200));
            return Err(format!(
                "its signer, subject \"{subject}\" of issuer \"{issuer}\", is not one that the policy names"
            ));
        }
        for (oid, pattern) in &self.extensions {
            if !(identity.extensions.get(*oid)).is_some_and(|it| pattern.is_match(it)) {
                return Err(format!("its certificate's extension {oid} does not match"));
            }
        }
        for (key, value) in &self.annotations {
            if signed.annotations.get(*key) != Some(value) {
                return Err(format!(
                    "its annotation {key} is missing or has another value"
                ));
            }
        }
        Ok(())
    }

    /// `image` is resolved. Without a type of `attestation`, its signatures are wanted.
    pub(in crate::engine) fn signed(
        &self,
        trust: &SignatureTrust,
        registry: &Registry,
        image: &Image,
        attestation: Option<&str>,
    ) -> Result<Accepted, Refusal> {
        let verification = Verification {
            image: image.clone(),
            repository: self.repository.clone(),
            tag_prefix: self.spec.tag_prefix.clone(),
            attestation: attestation.map(str::to_owned),
            trust: trust.clone(),
        };
        let findings = registry.findings(&verification, &self.spec.secrets)?;
        let (mut positions, mut causes) = (Vec::new(), Vec::new());
        for (position, finding) in findings.signatures.iter().enumerate() {
            let outcome = finding.outcome.as_ref().map_err(String::clone);
            let outcome = outcome.and_then(|signed| self.check(signed));
            (registry.run)
                .explain(|steps| steps.signature(&self.spec.name, &finding.name, &outcome));
            match outcome {
                Ok(()) => positions.push(position),
                Err(cause) if !causes.contains(&cause) => causes.push(cause),
                Err(_) => {}
            }
        }
        if !positions.is_empty() {
            return Ok(Accepted {
                findings,
                positions,
            });
        }
        let wanted = match attestation {
            Some(kind) => format!("attestations of type {kind}"),
            None => "signatures".to_owned(),
        };
        causes.truncate(MAX_CAUSES);
        Err(Refusal::Failed(match &findings.hint {
            _ if !causes.is_empty() => format!("no matching {wanted}: {}", causes.join("; ")),
            Some(hint) => format!("no {wanted} found; {hint}"),
            None => format!("no {wanted} found"),
        }))
    }
}

fn whole(source: String) -> String {
    format!("(?s)^(?:{source})$")
}

fn from_glob(glob: &str) -> String {
    let piece = |character: char| match character {
        '*' => ".*".to_owned(),
        '?' => ".".to_owned(),
        other => regex::escape(other.encode_utf8(&mut [0; 4])),
    };
    glob.chars().map(piece).collect()
}

/// A variable that comes out empty must not bring back a default, such as the public roots.
fn filled(settings: &dyn Settings, setting: Option<&Setting>) -> Result<Option<String>, Refusal> {
    match setting.map(|it| settings.text(it)).transpose()? {
        Some(text) if text.trim().is_empty() => {
            Err(Refusal::Failed("one of its variables is empty".to_owned()))
        }
        text => Ok(text.map(Cow::into_owned)),
    }
}

fn trusts(
    spec: &Attestor,
    settings: &dyn Settings,
    run: &Run,
) -> Result<Vec<SignatureTrust>, Refusal> {
    let optional = |setting: &Option<Setting>| filled(settings, setting.as_ref());
    let from_secret = |namespace: &str, name: &str| {
        let key = Confined::new(run).secret(namespace, name, &["cosign.pub"])?;
        keys(&String::from_utf8_lossy(&key))
    };
    let signers = match &spec.signer {
        SignerSpec::Keys(setting) => {
            let text = settings.text(setting)?;
            match (text.trim().strip_prefix("k8s://")).and_then(|it| it.split_once('/')) {
                Some((namespace, name)) => from_secret(namespace, name)?,
                None => keys(&text)?,
            }
        }
        SignerSpec::Secret { namespace, name } => {
            from_secret(&settings.text(namespace)?, &settings.text(name)?)?
        }
        SignerSpec::Certificate { cert, chain } => match (optional(cert)?, optional(chain)?) {
            (Some(cert), chain) => vec![Signer::Certificate { cert, chain }],
            (None, roots) => vec![Signer::Issued { roots }],
        },
        SignerSpec::Keyless { roots } => vec![Signer::Issued {
            roots: optional(roots)?,
        }],
        SignerSpec::Notary { certs, tsa_certs } => {
            let certs: Result<Vec<_>, _> = certs.iter().map(|it| settings.text(it)).collect();
            let (certs, tsa_certs) = (certs?.join("\n"), optional(tsa_certs)?);
            let is_tenants = run.policy.key().namespace.is_some();
            return Ok(vec![SignatureTrust::Notary(NotaryTrust {
                certs,
                tsa_certs,
                is_tenants,
            })]);
        }
    };
    let log = &spec.log;
    let trust = |signer| {
        let trust = CosignTrust {
            signer,
            hash: spec.hash,
            ignores_tlog: log.ignores_tlog,
            ignores_sct: log.ignores_sct,
            rekor_keys: optional(&log.rekor_keys)?,
            ctlog_keys: optional(&log.ctlog_keys)?,
            tsa_chain: optional(&log.tsa_chain)?,
            trusted_root: optional(&log.trusted_root)?,
        };
        Ok(SignatureTrust::Cosign(spec.format, trust))
    };
    signers.into_iter().map(trust).collect()
}

fn keys(pem: &str) -> Result<Vec<Signer>, Refusal> {
    let blocks = pem.split(PEM_START).skip(1);
    let all = Vec::from_iter(blocks.map(|it| Signer::Key(format!("{PEM_START}{}", it.trim_end()))));
    if all.is_empty() {
        let cause = "its key is neither PEM nor k8s://NAMESPACE/NAME";
        return Err(Refusal::Failed(cause.to_owned()));
    }
    Ok(all)
}

/// Whether enough entries of `set` pass `test`. Each key of an attestor is an entry of its own.
pub(super) fn satisfy(
    set: &AttestorSet,
    view: &View,
    test: &dyn Fn(&ResolvedAttestor, &SignatureTrust) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let (mut passed, mut refusals) = (0, Vec::new());
    for entry in &set.entries {
        let outcomes = match entry {
            AttestorEntry::Nested(inner) => vec![satisfy(inner, view, test)],
            AttestorEntry::One(spec) => {
                let outcomes = match ResolvedAttestor::new(spec, view, view.run()) {
                    Ok(it) => it.trusts.iter().map(|trust| test(&it, trust)).collect(),
                    Err(refusal) => vec![Err(refusal)],
                };
                let named =
                    |outcome: Result<(), Refusal>| outcome.map_err(|it| it.after(&spec.name));
                outcomes.into_iter().map(named).collect()
            }
        };
        passed += outcomes.iter().filter(|it| it.is_ok()).count();
        refusals.extend(outcomes.into_iter().filter_map(Result::err));
        if set.count.is_some_and(|count| passed >= count) {
            return Ok(());
        }
    }
    let needed = set.count.unwrap_or(passed + refusals.len());
    if passed >= needed {
        return Ok(());
    }
    let unknown = refusals
        .iter()
        .filter(|it| matches!(it, Refusal::Unknown(_)));
    let may_pass = passed + unknown.count() >= needed;
    let mut causes = Vec::from_iter(refusals.iter().map(Refusal::text));
    causes.dedup();
    let mut text = causes.join("; ");
    if passed + refusals.len() > 1 {
        text += &format!(" ({passed} of the {needed} needed attestors signed)");
    }
    Err(match may_pass {
        true => Refusal::Unknown(text),
        false => Refusal::Failed(text),
    })
}
