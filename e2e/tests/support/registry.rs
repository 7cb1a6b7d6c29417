//! A real registry on loopback, and tiny images in it. It has no referrers API, so signers keep
//! their list of referrers under a tag.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::process::Process;
use super::{Authority, PATIENCE, Scratch, free_port};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
/// `Registry::PASSWORD` at bcrypt's lowest cost, since it is checked for every request.
const HTPASSWD: &str = "puller:$2b$04$kubegatetestsaltkubegubT1T5oBm6V1v9tHP72DqYZtsEKzkPZy\n";

pub(crate) struct Registry {
    /// With the port, as `--insecure-registry` takes it.
    pub(crate) host: String,
    process: Option<Process>,
    folder: Arc<Scratch>,
}

#[derive(Clone, Debug)]
pub(crate) struct Image {
    pub(crate) host: String,
    pub(crate) repository: String,
    pub(crate) tag: String,
    pub(crate) digest: String,
    descriptor: Value,
}

impl Image {
    pub(crate) fn tagged(&self) -> String {
        format!("{}/{}:{}", self.host, self.repository, self.tag)
    }

    /// With the tag and the digest, as `mutateDigest` writes it.
    pub(crate) fn pinned(&self) -> String {
        format!("{}@{}", self.tagged(), self.digest)
    }

    pub(crate) fn by_digest(&self) -> String {
        format!("{}/{}@{}", self.host, self.repository, self.digest)
    }

    /// The same image in a registry that shares the store.
    pub(crate) fn at(&self, registry: &Registry) -> Self {
        let host = registry.host.clone();
        Self {
            host,
            ..self.clone()
        }
    }
}

impl Registry {
    pub(crate) const PASSWORD: &str = "open-sesame";

    /// In plain HTTP, with no login. Images are pushed and signed only here.
    pub(crate) fn open() -> Self {
        Self::serve(Arc::new(Scratch::new()), None, None)
    }

    /// Another on the same store, which wants the login in `docker_config`.
    pub(crate) fn with_login(&self) -> Self {
        let path = self.folder.write("htpasswd", HTPASSWD);
        let auth = json!({"htpasswd": {"realm": "test", "path": path}});
        Self::serve(self.folder.clone(), Some(auth), None)
    }

    /// Another on the same store, which speaks only TLS.
    pub(crate) fn with_tls(&self, authority: &Authority) -> Self {
        let pair = authority.serving();
        let file = (self.folder).write(&format!("{}.pem", unique()), pair.certificate + &pair.key);
        let tls = json!({"certificate": file, "key": file});
        Self::serve(self.folder.clone(), None, Some(tls))
    }

    fn serve(folder: Arc<Scratch>, auth: Option<Value>, tls: Option<Value>) -> Self {
        let host = format!("127.0.0.1:{}", free_port());
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "error"},
            "http": {"addr": host, "tls": tls.unwrap_or(json!({}))},
            "storage": {"filesystem": {"rootdirectory": folder.path("store")}},
        });
        if let Some(auth) = auth {
            config["auth"] = auth;
        }
        folder.write(&format!("{host}.yaml"), config.to_string());
        let process = None;
        let mut registry = Self {
            host,
            process,
            folder,
        };
        registry.start();
        registry
    }

    pub(crate) fn start(&mut self) {
        let file = |extension| self.folder.path(&format!("{}.{extension}", self.host));
        let mut command = Command::new("docker-registry");
        let mut process = Process::spawn(command.args(["serve", &file("yaml")]), &file("log"));
        process.await_start(|| TcpStream::connect(&self.host).is_ok());
        self.process = Some(process);
    }

    pub(crate) fn stop(&mut self) {
        self.process = None;
    }

    /// The paths that kubegate has asked for since the last start.
    pub(crate) fn requests(&self) -> Vec<String> {
        let log = self.process.as_ref().unwrap().log();
        let ours = log.lines().filter(|line| line.contains("\"kubegate/"));
        let paths = ours.filter_map(|line| line.split('"').nth(1)?.split(' ').nth(1));
        paths.map(str::to_owned).collect()
    }

    /// The `.dockerconfigjson` of a pull secret.
    pub(crate) fn docker_config(&self) -> String {
        let login = json!({"username": "puller", "password": Self::PASSWORD});
        json!({"auths": {&self.host: login}}).to_string()
    }

    /// Pushes an image that no test has seen, under a name such as `apps/web:v1`.
    pub(crate) fn push(&self, name: &str) -> Image {
        self.push_with(name, &json!({}))
    }

    /// `config` is such as `{"User": "1000"}`.
    pub(crate) fn push_with(&self, name: &str, config: &Value) -> Image {
        let (repository, tag) = name.split_once(':').unwrap();
        let config = json!({
            "os": "linux", "architecture": "amd64", "author": unique(), "config": config,
            "rootfs": {"type": "layers", "diff_ids": []},
        });
        let config = self.blob(
            repository,
            "application/vnd.oci.image.config.v1+json",
            &config,
        );
        let manifest = json!({"mediaType": MANIFEST, "config": config, "layers": []});
        self.put(repository, tag, manifest)
    }

    /// A multi-platform image, of images in one repository and their architectures.
    pub(crate) fn push_index(&self, tag: &str, images: &[(&Image, &str)]) -> Image {
        let entries = images.iter().map(|(image, architecture)| {
            let mut entry = image.descriptor.clone();
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            entry
        });
        let index = json!({"mediaType": INDEX, "manifests": Vec::from_iter(entries)});
        self.put(&images[0].0.repository, tag, index)
    }

    /// Adds a referrer with one JSON layer. Once notation has signed that, it is an attestation.
    pub(crate) fn attach(&self, image: &Image, artifact_type: &str, content: &Value) -> Image {
        let repository = &image.repository;
        let manifest = json!({
            "mediaType": MANIFEST, "artifactType": artifact_type, "subject": image.descriptor,
            "config": self.blob(repository, "application/vnd.oci.empty.v1+json", &json!({})),
            "layers": [self.blob(repository, "application/json", content)],
        });
        let referrer = self.put(repository, &unique(), manifest);
        let tag = image.digest.replace(':', "-");
        let empty = json!({"mediaType": INDEX, "manifests": []});
        let mut index = self.manifest(repository, &tag).unwrap_or(empty);
        let mut entry = referrer.descriptor.clone();
        entry["artifactType"] = artifact_type.into();
        index["manifests"].as_array_mut().unwrap().push(entry);
        self.put(repository, &tag, index);
        referrer
    }

    /// Files the signatures and referrers of `from` under `to`, which is in the same repository.
    pub(crate) fn copy_signatures(&self, from: &Image, to: &Image) {
        for suffix in [".sig", ".att", ""] {
            let tag = |image: &Image| image.digest.replace(':', "-") + suffix;
            if let Some(manifest) = self.manifest(&from.repository, &tag(from)) {
                self.put(&to.repository, &tag(to), manifest);
            }
        }
    }

    fn manifest(&self, repository: &str, tag: &str) -> Option<Value> {
        let (head, body) = self.send(&format!("GET /v2/{repository}/manifests/{tag}"), "", "");
        (!head.contains(" 404 ")).then(|| serde_json::from_str(&body).unwrap())
    }

    fn put(&self, repository: &str, tag: &str, mut manifest: Value) -> Image {
        manifest["schemaVersion"] = 2.into();
        let (media_type, body) = (
            manifest["mediaType"].as_str().unwrap(),
            manifest.to_string(),
        );
        let request = format!("PUT /v2/{repository}/manifests/{tag}");
        let (head, reply) = self.send(&request, media_type, &body);
        assert!(head.contains(" 201 "), "{request}: {reply}");
        Image {
            host: self.host.clone(),
            repository: repository.to_owned(),
            tag: tag.to_owned(),
            digest: digest(&body),
            descriptor: descriptor(media_type, &body),
        }
    }

    fn blob(&self, repository: &str, media_type: &str, content: &Value) -> Value {
        let (head, _) = self.send(&format!("POST /v2/{repository}/blobs/uploads/"), "", "");
        let location = head.lines().find_map(|it| it.strip_prefix("Location: "));
        let body = content.to_string();
        let request = format!("PUT {}&digest={}", location.unwrap(), digest(&body));
        let (head, reply) = self.send(&request, "application/octet-stream", &body);
        assert!(head.contains(" 201 "), "{request}: {reply}");
        descriptor(media_type, &body)
    }

    /// The reply's head and body. In HTTP/1.0 that ends with the connection.
    fn send(&self, request: &str, content_type: &str, body: &str) -> (String, String) {
        let mut stream = TcpStream::connect(&self.host).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let (host, length, mut reply) = (&self.host, body.len(), String::new());
        let request = format!(
            "{request} HTTP/1.0\r\nHost: {host}\r\nAccept: {MANIFEST}, {INDEX}\r\n\
             Content-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head.to_owned(), body.to_owned())
    }
}

fn digest(content: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

fn descriptor(media_type: &str, content: &str) -> Value {
    json!({"mediaType": media_type, "digest": digest(content), "size": content.len()})
}

pub(super) fn unique() -> String {
    format!("{:016x}", fastrand::u64(..))
}
