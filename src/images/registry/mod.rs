//! A client for the read side of the OCI distribution API. It believes nothing but hashes.

mod addresses;
mod auth;
mod budget;
mod logins;
mod manifest;
mod transport;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, LINK};
use http::{HeaderValue, StatusCode};
use quick_cache::sync::Cache;
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256, Sha384, Sha512};
use url::{Origin, Url};

use super::cache::{self, Key};
use crate::k8s::image::registries::Logins;
use crate::k8s::image::registries::RegistryError::{self, Failed, Unavailable};
use crate::k8s::image::{Image, is_digest, is_tag};
pub(crate) use addresses::InsecureRegistry;
use addresses::Scope;
use auth::Challenge;
pub(super) use budget::{Budget, parsed_size};
use logins::Keyring;
pub(super) use manifest::{Descriptor, Manifest};
use transport::{Call, Reply, Transport, shown};

/// For one operation, so that it ends within a webhook's default of 10 s.
pub(super) const TIMEOUT: Duration = Duration::from_secs(8);
/// What the specification asks a registry to accept.
pub(super) const MAX_MANIFEST: usize = 4 << 20;
pub(super) const MAX_BLOB: usize = 16 << 20;
const MAX_PAGES: usize = 32;
const MAX_LISTED: usize = 10_000;

pub(super) async fn within<T>(
    deadline: Instant,
    host: &str,
    work: impl Future<Output = Result<T, RegistryError>>,
) -> Result<T, RegistryError> {
    let late = |_| Unavailable(format!("{host} gave no full answer within {TIMEOUT:?}"));
    (tokio::time::timeout_at(deadline.into(), work).await).map_err(late)?
}

pub(super) struct Client {
    transport: Transport,
    challenges: Cache<Origin, Challenge>,
    /// By repository, realm and login.
    tokens: cache::Cache<HeaderValue>,
    /// The position of the login that a repository last took, unless it is the first.
    accepted: Cache<Key, usize>,
}

/// One operation's access to one repository.
#[derive(Clone)]
pub(super) struct Repository {
    client: Arc<Client>,
    /// Ends in `/v2/<path>/`.
    base: Url,
    path: String,
    keyring: Keyring,
    /// Stands for the repository and the logins that apply to it.
    pub(super) key: Key,
    pub(super) budget: Arc<Budget>,
}

/// A manifest, with the facts that a signature of it must name.
pub(super) struct Stored {
    pub(super) manifest: Manifest,
    pub(super) media_type: String,
    pub(super) digest: String,
    pub(super) bytes: Bytes,
}

pub(super) struct Referrers {
    pub(super) listed: Vec<Descriptor>,
    pub(super) is_complete: bool,
}

impl Client {
    pub(super) fn new(
        insecure: Vec<InsecureRegistry>,
        authorities: Vec<CertificateDer<'static>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            transport: Transport::new(insecure, authorities),
            challenges: Cache::new(256),
            tokens: cache::Cache::new(4 << 20),
            accepted: Cache::new(1024),
        })
    }

    pub(super) fn repository(
        self: &Arc<Self>,
        image: &Image,
        logins: &Logins,
    ) -> Result<Repository, RegistryError> {
        let Image { registry, path, .. } = image;
        let base = |scheme| {
            let url = Url::parse(&format!("{scheme}://{registry}/v2/{path}/"));
            url.map_err(|error| Failed(format!("{registry} is not a registry: {error}")))
        };
        let base = match base("http")? {
            plain if self.transport.is_insecure(&plain) => plain,
            _ => base("https")?,
        };
        let keyring = Keyring::new(logins, image);
        Ok(Repository {
            client: Arc::clone(self),
            key: Key::of((&base, &keyring)),
            base,
            path: path.clone(),
            keyring,
            budget: Arc::new(self.transport.budget()),
        })
    }
}

impl Repository {
    pub(super) fn host(&self) -> String {
        shown(&self.base)
    }

    pub(super) fn absent(&self, what: &str) -> RegistryError {
        Failed(format!("{}/{} has no {what}", self.host(), self.path))
    }

    fn sent(&self, what: &str) -> RegistryError {
        Failed(format!("{} sent {what}", self.host()))
    }

    /// No reference reaches a path but through here.
    fn url(&self, kind: &str, reference: &str, is_valid: fn(&str) -> bool) -> Option<Url> {
        let url = self.base.join(&format!("{kind}/{reference}"));
        url.ok().filter(|_| is_valid(reference))
    }

    fn digest_url(&self, kind: &str, digest: &str) -> Result<Url, RegistryError> {
        (self.url(kind, digest, is_digest)).ok_or_else(|| self.sent("an invalid digest"))
    }

    async fn found(&self, call: Call) -> Result<Option<Reply>, RegistryError> {
        let reply = self.get(call).await?;
        match reply.status {
            StatusCode::OK => Ok(Some(reply)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(reply.unexpected()),
        }
    }

    pub(super) async fn tagged(&self, tag: &str) -> Result<Option<Stored>, RegistryError> {
        let url = self.url("manifests", tag, is_tag);
        let url = url.ok_or_else(|| Failed(format!("{tag:?} is not a valid tag")))?;
        let call = Call::new(url, manifest::ACCEPT, MAX_MANIFEST);
        let Some(reply) = self.found(call).await? else {
            return Ok(None);
        };
        let digest = format!("sha256:{}", hash::<Sha256>(&reply.body).await);
        self.stored(reply, digest).map(Some)
    }

    pub(super) async fn manifest(&self, digest: &str) -> Result<Stored, RegistryError> {
        let url = self.digest_url("manifests", digest)?;
        let call = Call::new(url, manifest::ACCEPT, MAX_MANIFEST);
        self.stored(self.checked(call, digest).await?, digest.to_owned())
    }

    pub(super) async fn blob(&self, digest: &str, limit: usize) -> Result<Bytes, RegistryError> {
        let call = Call::new(self.digest_url("blobs", digest)?, "*/*", limit);
        Ok(self.checked(call, digest).await?.body)
    }

    async fn checked(&self, call: Call, digest: &str) -> Result<Reply, RegistryError> {
        let reply = self.found(call).await?.ok_or_else(|| self.absent(digest))?;
        let (algorithm, expected) = digest.split_once(':').unwrap_or_default();
        let actual = match algorithm {
            "sha512" => hash::<Sha512>(&reply.body).await,
            "sha384" => hash::<Sha384>(&reply.body).await,
            _ => hash::<Sha256>(&reply.body).await,
        };
        match actual == expected {
            true => Ok(reply),
            false => Err(self.sent(&format!("content that does not match its digest, {digest}"))),
        }
    }

    fn stored(&self, reply: Reply, digest: String) -> Result<Stored, RegistryError> {
        self.budget.charge_parsing(&reply.body)?;
        let manifest = serde_json::from_slice::<Manifest>(&reply.body).ok();
        let manifest = manifest.filter(|manifest| manifest.schema_version == 2);
        let manifest = manifest.ok_or_else(|| self.sent("no OCI or Docker schema 2 manifest"))?;
        let header = reply
            .headers
            .get(CONTENT_TYPE)
            .and_then(|it| it.to_str().ok());
        let media_type = match manifest.media_type.as_str() {
            "" => header
                .and_then(|it| it.split(';').next())
                .unwrap_or_default(),
            own => own,
        };
        Ok(Stored {
            media_type: media_type.to_owned(),
            manifest,
            digest,
            bytes: reply.body,
        })
    }

    /// From the referrers API, or from the tag that stands in for it.
    pub(super) async fn referrers(&self, digest: &str) -> Result<Referrers, RegistryError> {
        let (mut listed, mut next) = (Vec::new(), Some(self.digest_url("referrers", digest)?));
        for page in 0..MAX_PAGES {
            let Some(url) = next.take_if(|_| listed.len() < MAX_LISTED) else {
                break;
            };
            let reply = self
                .get(Call::new(url, manifest::ACCEPT, MAX_MANIFEST))
                .await?;
            let is_html = (reply.headers.get(CONTENT_TYPE))
                .is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
            match (reply.status.as_u16(), page, is_html) {
                // Registries without the API refuse it in all these ways.
                (400 | 404..=406 | 501, 0, _) | (200, 0, true) => {
                    let (algorithm, hex) = digest.split_once(':').unwrap_or_default();
                    let index = self.tagged(&format!("{algorithm}-{hex:.64}")).await?;
                    listed.extend(index.into_iter().flat_map(|it| it.manifest.manifests));
                }
                (200, ..) => {
                    self.budget.charge_parsing(&reply.body)?;
                    let index = serde_json::from_slice::<Manifest>(&reply.body);
                    let index = index.map_err(|_| self.sent("an unreadable list of referrers"))?;
                    listed.extend(index.manifests);
                    next = self.next_page(&reply)?;
                }
                _ => return Err(reply.unexpected()),
            }
        }
        let is_complete = next.is_none() && listed.len() <= MAX_LISTED;
        listed.truncate(MAX_LISTED);
        let mut seen = HashSet::new();
        listed.retain(|referrer| seen.insert(referrer.digest.clone()));
        Ok(Referrers {
            listed,
            is_complete,
        })
    }

    fn next_page(&self, reply: &Reply) -> Result<Option<Url>, RegistryError> {
        let headers = reply.headers.get_all(LINK).iter();
        let text = String::from_iter(headers.map(|it| String::from_utf8_lossy(it.as_bytes())));
        let mut links = text.split('<').filter_map(|link| link.split_once('>'));
        let Some((target, _)) = links.find(|(_, parameters)| parameters.contains("next")) else {
            return Ok(None);
        };
        // The login goes with the request for it.
        match reply.url.join(target) {
            Ok(url) if url.origin() == self.base.origin() => Ok(Some(url)),
            _ => Err(self.sent("a link to referrers on another host")),
        }
    }

    /// From where a trusted certificate says. A company's lists are on its private network, but
    /// a tenant who picks the certificate must not pick an address there.
    pub(super) async fn revocation_list(
        &self,
        url: &str,
        is_tenants: bool,
    ) -> Result<Bytes, RegistryError> {
        let url = Url::parse(url).map_err(|_| Failed("its address is invalid".to_owned()))?;
        let transport = &self.client.transport;
        let scope = match is_tenants {
            true => Scope::Public,
            false => transport.scope_of(&self.base).max(Scope::Private),
        };
        let call = Call {
            scope,
            redirect_scope: Some(scope),
            may_be_plain: true,
            ..Call::new(url, "*/*", MAX_BLOB)
        };
        let reply = transport.send(call, &self.budget).await?;
        match reply.status {
            StatusCode::OK => Ok(reply.body),
            _ => Err(Unavailable(reply.unexpected().to_string())),
        }
    }
}

/// In hex. It pauses, since a shard has one thread.
async fn hash<D: Digest>(bytes: &[u8]) -> String {
    let mut hasher = D::new();
    for (index, chunk) in bytes.chunks(256 << 10).enumerate() {
        if index > 0 {
            tokio::task::yield_now().await;
        }
        hasher.update(chunk);
    }
    hex::encode(hasher.finalize())
}
