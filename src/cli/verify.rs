//! `kubegate verify`: has images verified ahead of a write that goes around the proxy.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, header};
use serde_json::json;

use super::cluster_access::ContextArgs;
use super::console::{self, CommandResult};
use super::flags;
use super::text::printable;
use crate::admission::backstop::images::command::{ImageOutcome, PARAMETER, Question, workloads};
use crate::cluster::api::read_reply;
use crate::cluster::session::Credential;
use crate::k8s::collection::Collection;
use crate::k8s::documents::InputError;

const EXAMPLES: &str = "\
Examples:
  kubegate verify --namespace shop registry.example/shop/web:1.4
  kubectl set image deployment/web web=\"$(kubegate verify registry.example/shop/web:1.4)\"

The context must go through kubegate's proxy, and you must be allowed to create the kind there.
It prints each image with its digest, once the API server admits that.

Exit code: 0, or 1 when an image does not pass, or 2 on any other failure.";
const PATIENCE: Duration = Duration::from_secs(180);
const MAX_REPLY: usize = 4 << 20;

/// Verify images, so that the API server admits their digests from any writer
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Verify {
    /// Images, by tag or by digest
    #[arg(value_name = "IMAGE", required = true)]
    images: Vec<String>,
    /// Where they are to run [default: the context's]
    #[arg(short, long, value_name = "NAME", value_parser = flags::namespace)]
    namespace: Option<String>,
    /// The workload that is to run them: Pod, or a controller of Pods
    #[arg(long, value_name = "KIND", default_value = "Deployment", value_parser = workload)]
    kind: [&'static str; 3],
    /// One of the workload's imagePullSecrets
    #[arg(long, value_name = "NAME")]
    pull_secret: Vec<String>,
    #[command(flatten)]
    cluster: ContextArgs,
}

fn workload(text: &str) -> Result<[&'static str; 3], String> {
    let kinds = || Vec::from_iter(workloads().map(|[.., kind]| kind)).join(", ");
    (workloads().find(|[.., kind]| kind.eq_ignore_ascii_case(text)))
        .ok_or_else(|| format!("expected one of {}", kinds()))
}

impl Verify {
    pub(super) async fn run(self, notes: &mut Vec<String>) -> CommandResult {
        let context = (self.cluster.files()?).context(self.cluster.context.as_deref())?;
        let failed = |cause: String| InputError(format!("the context {:?}: {cause}", context.name));
        let [group, resource, _] = self.kind;
        let namespace = self.namespace.as_ref().unwrap_or(&context.namespace);
        let collection = Collection::new(group, "v1", resource).within(namespace);
        let path = format!("{}?dryRun=All&{PARAMETER}=true", collection.path());
        let question = Question {
            images: self.images,
            pull_secrets: self.pull_secret,
        };
        let request = Request::post(&path)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Bytes::from(json!(question).to_string()))
            .map_err(|error| failed(error.to_string()))?;
        let sessions = context.connect().await?;
        let sent = sessions.write(request, Credential::Own, MAX_REPLY);
        let reply = tokio::time::timeout(PATIENCE, sent).await;
        let reply = reply.map_err(|_| failed(format!("no answer within {PATIENCE:?}")))?;
        let reply = reply.map_err(|error| failed(error.to_string()))?;
        let outcomes: Vec<ImageOutcome> = match read_reply(&path, &reply) {
            // The API server has found the body to be no workload.
            Err(error) if error.code() == Some(422) => {
                let cause = "it does not go through a kubegate that enforces its policies now";
                return Err(failed(cause.to_owned()));
            }
            outcomes => outcomes?,
        };
        let has_passed = outcomes.iter().all(|it| it.errors.is_empty());
        for outcome in outcomes {
            notes.extend(outcome.warnings);
            (outcome.errors.iter()).for_each(|it| console::tell("error", it));
            // With some missing, a script would pair the lines with the wrong images.
            if has_passed {
                console::print(&format!("{}\n", printable(&outcome.image)))?;
            }
        }
        Ok(has_passed)
    }
}
