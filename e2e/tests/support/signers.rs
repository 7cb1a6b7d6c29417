//! The real cosign and notation, with keys that are made once for each run of the tests.

use std::collections::HashMap;
use std::fs;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};

use super::registry::unique;
use super::{Image, Output, Scratch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    /// cosign 2's `.sig` and `.att` tags.
    Tags,
    /// cosign 3's referrer.
    Bundle,
}

pub(crate) struct Cosign {
    /// PEM.
    pub(crate) public_key: String,
    home: Scratch,
}

pub(crate) struct Notation {
    /// PEM.
    pub(crate) certificate: String,
    home: Scratch,
}

type Made<T> = LazyLock<Mutex<HashMap<&'static str, &'static T>>>;

fn once<T>(made: &Made<T>, name: &'static str, make: fn(Scratch) -> T) -> &'static T {
    let mut made = made.lock().unwrap();
    (made.entry(name)).or_insert_with(|| Box::leak(Box::new(make(Scratch::new()))))
}

/// Given an image, its registry is also the proxy, and refuses whatever would leave loopback.
fn command(program: &str, home: &Scratch, image: Option<&Image>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().current_dir(home.path(""));
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command.env("COSIGN_PASSWORD", "");
    command.envs(["HOME", "NOTATION_CONFIG"].map(|name| (name, home.path(""))));
    if let Some(image) = image {
        let url = format!("http://{}", image.host);
        command.envs(["HTTP_PROXY", "HTTPS_PROXY", "TUF_MIRROR"].map(|name| (name, &url)));
    }
    command
}

impl Cosign {
    /// The same name gives the same key.
    pub(crate) fn key(name: &'static str) -> &'static Self {
        static MADE: Made<Cosign> = LazyLock::new(Mutex::default);
        once(&MADE, name, |home| {
            Output::of(command("cosign", &home, None).arg("generate-key-pair")).ok();
            let public_key = fs::read_to_string(home.path("cosign.pub")).unwrap();
            Self { public_key, home }
        })
    }

    pub(crate) fn sign(&self, image: &Image, format: Format) {
        self.sign_with(image, format, |_| {});
    }

    /// `change` may add an argument such as `--annotations=a=b`, or set `COSIGN_REPOSITORY`.
    pub(crate) fn sign_with(
        &self,
        image: &Image,
        format: Format,
        change: impl FnOnce(&mut Command),
    ) {
        let mut command = self.signing("sign", image, format);
        change(&mut command);
        Output::of(&mut command).ok();
    }

    pub(crate) fn attest(&self, image: &Image, format: Format, kind: &str, predicate: &Value) {
        let file = self.home.write(&unique(), predicate.to_string());
        let mut command = self.signing("attest", image, format);
        Output::of(command.args(["--type", kind, "--predicate", &file])).ok();
    }

    pub(crate) fn verify(&self, image: &Image, format: Format) {
        let mut command = command("cosign", &self.home, Some(image));
        command.args([
            "verify",
            &image.tagged(),
            "--key=cosign.pub",
            "--insecure-ignore-tlog",
        ]);
        Output::of(command.arg(format!("--new-bundle-format={}", format == Format::Bundle))).ok();
    }

    /// In base64.
    pub(crate) fn sign_blob(&self, blob: &str) -> String {
        let [file, signature] = [self.home.write(&unique(), blob), self.home.path(&unique())];
        let mut command = command("cosign", &self.home, None);
        command.args([
            "sign-blob",
            &file,
            "--yes",
            "--key=cosign.key",
            "--output-signature",
            &signature,
        ]);
        command.args([
            "--use-signing-config=false",
            "--tlog-upload=false",
            "--new-bundle-format=false",
        ]);
        Output::of(&mut command).ok();
        fs::read_to_string(signature).unwrap()
    }

    /// An attestor entry that needs no transparency log.
    pub(crate) fn attestor(&self) -> Value {
        json!({"keys": {"publicKeys": self.public_key, "rekor": {"ignoreTlog": true}}})
    }

    fn signing(&self, verb: &str, image: &Image, format: Format) -> Command {
        let mut command = command("cosign", &self.home, Some(image));
        command.args([verb, &image.by_digest(), "--yes", "--key=cosign.key"]);
        command.args(["--use-signing-config=false", "--tlog-upload=false"]);
        command.arg(format!("--new-bundle-format={}", format == Format::Bundle));
        command
    }
}

impl Notation {
    /// The same name gives the same key.
    pub(crate) fn key(name: &'static str) -> &'static Self {
        static MADE: Made<Notation> = LazyLock::new(Mutex::default);
        once(&MADE, name, |home| {
            let arguments = ["cert", "generate-test", "--default", "signer"];
            Output::of(command("notation", &home, None).args(arguments)).ok();
            let certificate = fs::read_to_string(home.path("localkeys/signer.crt")).unwrap();
            Self { certificate, home }
        })
    }

    /// `envelope` is `jws` or `cose`.
    pub(crate) fn sign(&self, image: &Image, envelope: &str) {
        let mut command = command("notation", &self.home, Some(image));
        command.args([
            "sign",
            "--insecure-registry",
            "--signature-format",
            envelope,
        ]);
        Output::of(command.arg(image.by_digest())).ok();
    }
}
