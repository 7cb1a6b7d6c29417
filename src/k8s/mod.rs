//! Facts about Kubernetes and its formats. Nothing here talks to a server.

pub(crate) mod admission;
pub(crate) mod allowed_calls;
pub(crate) mod attributes;
pub(crate) mod built_in;
pub(crate) mod collection;
pub(crate) mod credential;
pub(crate) mod diff;
pub(crate) mod documents;
pub(crate) mod duration;
pub(crate) mod forecast;
pub(crate) mod image;
pub(crate) mod json;
pub(crate) mod member;
pub(crate) mod merge_patch;
pub(crate) mod merge_schema;
pub(crate) mod number;
pub(crate) mod openapi;
pub(crate) mod pod_controllers;
pub(crate) mod pointer;
pub(crate) mod protobuf;
pub(crate) mod quantity;
pub(crate) mod reads;
pub(crate) mod support;
pub(crate) mod warnings;
pub(crate) mod yaml;
