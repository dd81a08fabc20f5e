//! What the `cos-agent` relation gets: where the metrics are, the alert rules and the dashboard.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context as _, Result};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::model::{Databag, Model, databag};
use crate::config::input;

/// The collector is a subordinate on the same machine.
pub(super) const METRICS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9643);

const ALERTS: &str = include_str!("../../../deploy/monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../deploy/monitoring/dashboard.json");

pub(super) fn offer(model: &Model) -> Result<Databag> {
    let config = json!({
        "metrics_alert_rules": alert_rules(model)?,
        "log_alert_rules": {},
        "dashboards": [dashboard()?],
        "metrics_scrape_jobs": [{
            "job_name": format!("{}_0_default", model.application()),
            "metrics_path": "/metrics",
            "static_configs": [{"targets": [METRICS]}],
        }],
        "log_slots": [],
    });
    Ok(databag([("config", config.to_string())]))
}

/// COS confines each rule to the application that its labels name.
fn alert_rules(model: &Model) -> Result<Value> {
    let application = model.application();
    // The collector names the job, and has others of its own for this application.
    let job = format!(r#"job=~".*{application}_0_default.*""#);
    let mut rules: Value = input::yaml(&ALERTS.replace(r#"job="apilb""#, &job))?;
    for group in rules["groups"].as_array_mut().context("the alert rules have no groups")? {
        group["name"] = format!("{}_{application}_alerts", model.uuid).replace('-', "_").into();
        for rule in group["rules"].as_array_mut().into_iter().flatten() {
            let labels = &mut rule["labels"];
            labels["juju_model"] = json!(model.name);
            labels["juju_model_uuid"] = json!(model.uuid);
            labels["juju_application"] = json!(application);
        }
    }
    Ok(rules)
}

/// COS supplies the data source, under a name of its own.
fn dashboard() -> Result<String> {
    let mut dashboard: Value =
        serde_json::from_str(&DASHBOARD.replace("$datasource", "${prometheusds}"))?;
    if let Some(variables) = dashboard["templating"]["list"].as_array_mut() {
        variables.retain(|variable| variable["type"] != "datasource");
    }
    let mut packed = Vec::new();
    lzma_rs::xz_compress(&mut dashboard.to_string().as_bytes(), &mut packed)?;
    Ok(BASE64_STANDARD.encode(packed))
}
