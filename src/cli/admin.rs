//! The admin port: plain HTTP for probes and Prometheus.

use std::convert::Infallible;
use std::sync::Arc;

use http::{Response, StatusCode};

use crate::admission::metrics::Metrics;
use crate::admission::policies::Policies;
use crate::net::server::{Body, Handler, Received, respond};

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) fn handler(
    policies: Arc<Policies>,
    metrics: Arc<Metrics>,
    serving: crate::net::server::Drain,
) -> impl Handler {
    tower::service_fn(move |received: Received| {
        let response = answer(
            &policies,
            &metrics,
            serving.signal.is_cancelled(),
            received.request.uri().path(),
        );
        std::future::ready(Ok::<_, Infallible>(response))
    })
}

fn answer(policies: &Policies, metrics: &Metrics, is_draining: bool, path: &str) -> Response<Body> {
    let unready = |reason: &'static str| respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, reason);
    match path {
        "/readyz" if is_draining => unready("shutting down\n"),
        "/readyz" if policies.current().is_none() => unready("policies are not loaded\n"),
        "/healthz" | "/readyz" => respond(StatusCode::OK, TEXT, "ok\n"),
        "/metrics" => match metrics.render() {
            Ok(page) => respond(StatusCode::OK, OPEN_METRICS, page),
            Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
        },
        _ => respond(
            StatusCode::NOT_FOUND,
            TEXT,
            "try /healthz, /readyz or /metrics\n",
        ),
    }
}
