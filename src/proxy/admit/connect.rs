//! Exec, attach, port-forward and proxy: the object judged is their options, from the query.

use http::{Request, Response};
use serde_json::{Map, Value, json};

use super::exchange::Exchange;
use crate::admission::judge::{Attributes, Judged};
use crate::admission::report::Outcome;
use crate::k8s::attributes::Operation;
use crate::net::server::Body;
use crate::proxy::classify::Route;
use crate::proxy::headers::add_warnings;
use crate::proxy::query::Query;
use crate::proxy::refusal::Refusal;

pub(super) async fn judge(exchange: Exchange<'_>, body: Body) -> Result<Response<Body>, Refusal> {
    let judged = evaluate(&exchange).await?;
    exchange.enforce(&judged)?;
    exchange.record(&judged, Outcome::Allowed);
    let sender = &exchange.sender;
    let request = Request::from_parts(sender.head.clone(), body);
    let mut response = sender.shared.pass(request, sender.caller.clone()).await?;
    if response.status().is_informational() || response.status().is_success() {
        exchange.fire(exchange.trigger(&judged, judged.request.object().clone()));
    }
    add_warnings(response.headers_mut(), &judged.warnings());
    Ok(response)
}

pub(super) async fn evaluate(exchange: &Exchange<'_>) -> Result<Judged, Refusal> {
    let (sender, route) = (&exchange.sender, exchange.route);
    exchange.authorize().await?;
    let mut object = Value::Object(match route.subresource.as_str() {
        // The query is the backend's, in any syntax.
        "proxy" => proxy_options(route, sender.head.uri.path()),
        _ => options(&route.subresource, &sender.query()?),
    });
    json_patch::merge(&mut object, &exchange.scope.type_meta());
    let attributes = Attributes {
        operation: Operation::Connect,
        object,
        old_object: Value::Null,
        hides_old_object: false,
        options: Value::Null,
        dry_run: false,
    };
    let _judging = sender
        .shared
        .capacity
        .turn_to_judge(&sender.user.username)
        .await?;
    exchange.evaluate(attributes, Vec::new()).await
}

fn proxy_options(route: &Route, raw_path: &str) -> Map<String, Value> {
    let has_path = !route.rest.is_empty() || raw_path.ends_with('/');
    has_path
        .then(|| ("path".to_owned(), json!(format!("/{}", route.rest))))
        .into_iter()
        .collect()
}

/// As the server serializes them: false and empty fields are left out, but for `command`.
fn options(subresource: &str, query: &Query) -> Map<String, Value> {
    let mut fields = Map::new();
    if matches!(subresource, "exec" | "attach") {
        for stream in ["stdin", "stdout", "stderr", "tty"] {
            if query.flag(stream) == Some(true) {
                fields.insert(stream.to_owned(), json!(true));
            }
        }
        if let Some(name) = query.first("container").filter(|name| !name.is_empty()) {
            fields.insert("container".to_owned(), json!(name));
        }
    }
    if subresource == "exec" {
        let command: Vec<&str> = query.all("command").collect();
        let command = (!command.is_empty()).then_some(command);
        fields.insert("command".to_owned(), json!(command));
    }
    if subresource == "portforward" {
        let listed = query.all("ports").flat_map(|ports| ports.split(','));
        let ports: Vec<u16> = listed.filter_map(|port| port.parse().ok()).collect();
        fields.extend((!ports.is_empty()).then(|| ("ports".to_owned(), json!(ports))));
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_come_from_the_query() {
        let read =
            |subresource, raw| Value::Object(options(subresource, &Query::parse(raw).unwrap()));
        assert_eq!(
            read(
                "exec",
                "command=sh&command=-c&comman%64=a+b&stdout=1&tty=false&container=app"
            ),
            json!({"command": ["sh", "-c", "a b"], "stdout": true, "container": "app"})
        );
        assert_eq!(read("attach", "stdin&command=sh"), json!({"stdin": true}));
        assert_eq!(
            read("portforward", "ports=80,443&ports=22"),
            json!({"ports": [80, 443, 22]})
        );
    }
}
