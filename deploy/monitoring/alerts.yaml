# Prometheus rules. They expect the scrape job to be named `apilb`. docs/runbook.md says what to do for each.
groups:
  - name: apilb
    rules:
      - alert: ApilbAgentDown
        expr: up{job="apilb"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer. Its datapath forwards, but follows no change of health."
      - alert: ApilbLoopStopped
        expr: apilb_status_stale == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The agent's loop on {{ $labels.instance }} has stopped, so no backend is judged. Restart the agent."
      - alert: ApilbWorkerStuck
        expr: apilb_waits > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps waiting for something. `apilb status` says what."
      - alert: ApilbReloadRefused
        expr: apilb_config_last_reload_successful == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its config, and its next start may fail on it. `apilb status` has the error."
      - alert: ApilbStateNotUnderstood
        expr: apilb_state_not_understood > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not read all of its stored state. `apilb status` says which part."
      - alert: ApilbServiceDown
        expr: apilb_service_serving == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} has no usable backend, and refuses every client."
      - alert: ApilbServiceBlocked
        expr: apilb_service_blocked == 1
        for: 10s
        labels: {severity: critical}
        annotations:
          summary: "Clients of {{ $labels.service }} on {{ $labels.instance }} get through to no backend, though probes do. `apilb status` names the likely cause."
      - alert: ApilbClientsDoNotGetThrough
        expr: apilb_backend_blocked + apilb_backend_detour > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Clients do not get from {{ $labels.instance }} to {{ $labels.backend }} the usual way. `apilb status` names the likely cause."
      - alert: ApilbClientsReset
        expr: increase(apilb_backend_resets_total{cause=~"silent|hung|evicted"}[10m]) > 0
        for: 0s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has reset the clients of {{ $labels.backend }} ({{ $labels.cause }}). Its log has the evidence."
      - alert: ApilbSynsFail
        expr: rate(apilb_backend_unanswered_syns_total[5m]) + rate(apilb_backend_retried_syns_total[5m]) > 0.05 * rate(apilb_backend_opened_connections_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} rejects or ignores many of the SYNs from {{ $labels.instance }}."
      - alert: ApilbProbesSlow
        expr: histogram_quantile(0.9, rate(apilb_backend_probe_duration_seconds_bucket[5m])) > 0.3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is slow to answer the probes of {{ $labels.instance }}, and may be overloaded."
      - alert: ApilbClientAtLimit
        expr: rate(apilb_refused_packets_total{reason="client_limit"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses a client that has max-connections-per-client. `apilb connections` shows which."
      - alert: ApilbSynFlood
        expr: rate(apilb_dropped_packets_total{reason="challenged"}[1m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is flooded with SYNs from unknown addresses."
      - alert: ApilbBackendNotUp
        expr: apilb_backend_state{state="up"} == 0 unless ignoring (state) apilb_backend_draining == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is not up, as {{ $labels.instance }} sees it."
      - alert: ApilbBackendFlapping
        expr: changes(apilb_backend_state_change_timestamp_seconds[15m]) > 6
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} keeps changing its state, as {{ $labels.instance }} sees it."
      - alert: ApilbTableNearlyFull
        expr: apilb_connections / apilb_max_connections > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near max-connections."
      - alert: ApilbOutOfRoom
        expr: rate(apilb_refused_packets_total{reason=~"table_full|no_port"}[5m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses connections ({{ $labels.reason }}). Raise max-connections, or widen nat-ports."
      - alert: ApilbDropsPackets
        expr: rate(apilb_dropped_packets_total{reason=~"no_route|internal|hop_limit|fragment"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops packets ({{ $labels.reason }}). `apilb trace` shows which."
      # If two clusters have the same VIP, add a label that tells them apart to each `by`.
      - alert: ApilbVipUnheld
        expr: max by (vip) (apilb_vip_holders) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No node is known to hold the VIP {{ $labels.vip }}."
      - alert: ApilbVipSplit
        expr: sum by (vip) (apilb_vip_held) > 1 or max by (vip) (apilb_vip_holders) > 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Several nodes hold the VIP {{ $labels.vip }}. VRRP may not pass between them."
      - alert: ApilbPeerOutOfStep
        expr: apilb_peer_in_step == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not replicate with {{ $labels.peer }}, so a failover would reset connections."
      - alert: ApilbStandbyOutOfRoom
        expr: apilb_peer_connections_without_room > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for some connections of {{ $labels.peer }}. Raise max-connections."
      - alert: ApilbReplicationRefused
        expr: rate(apilb_replication_refused_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Something without the peer key keeps connecting to {{ $labels.instance }}."
      - alert: ApilbHasWarnings
        expr: apilb_warnings > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "`apilb status` on {{ $labels.instance }} has warnings."
