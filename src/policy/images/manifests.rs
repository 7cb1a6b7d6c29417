//! `validate.manifests`: an object must equal the signed manifest in its own annotations.

use super::AttestorSet;
use super::attestors::Verifier;
use crate::expr::glob::Glob;
use crate::k8s::image::signatures::CosignFormat;
use crate::policy::reader::{Node, PolicyReader};

pub(crate) struct SignedManifest {
    pub(crate) attestors: Vec<AttestorSet>,
    /// The prefix of the annotations.
    pub(crate) domain: String,
    pub(crate) ignored: Vec<IgnoredFields>,
}

pub(crate) struct IgnoredFields {
    /// Each as group, version, kind, namespace and name. Empty for every object.
    pub(crate) objects: Vec<[Glob; 5]>,
    /// Dotted paths.
    pub(crate) fields: Vec<Glob>,
}

impl PolicyReader {
    pub(in crate::policy) fn as_signed_manifest(&mut self, node: &Node) -> Option<SignedManifest> {
        let known = ["attestors", "annotationDomain", "ignoreFields", "dryRun"];
        self.fields(node, &[&known[..], &["repository"]].concat());
        if let Some(found) = node.filled("repository") {
            self.unsupported(&found, "manifests that are kept in a repository");
        }
        // The server's defaults are filled in here, with no dry run.
        self.section(node, "dryRun", &["enable", "namespace"]);
        let format = Some(CosignFormat::Tags);
        let attestors = self.attestor_sets(
            node,
            Verifier {
                entry: node,
                format,
            },
        );
        if attestors.is_empty() {
            return self.missing(node, "no signer is named; add `attestors`");
        }
        let ignored = self.each(node, "ignoreFields", |reader, item| {
            reader.fields(item, &["objects", "fields"]);
            let objects = reader.each(item, "objects", |reader, object| {
                let parts = ["group", "version", "kind", "namespace", "name"];
                reader.fields(object, &parts);
                Some(parts.map(|key| Glob::new(reader.text(object, key).unwrap_or("*"))))
            });
            let fields = reader.globs(item, "fields");
            Some(IgnoredFields { objects, fields })
        });
        let domain = self.text(node, "annotationDomain");
        Some(SignedManifest {
            attestors,
            domain: domain.unwrap_or("cosign.sigstore.dev").to_owned(),
            ignored,
        })
    }
}
