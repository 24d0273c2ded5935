# Every server reports the whole cluster, so each rule takes `max` over them before it adds anything up.
# `llmgw_problems` is the list that `llmgw ctl status` prints. The other metrics are for the alerts that name a
# model or a domain, and for trends.
groups:
  - name: llmgw-serving
    rules:
      - alert: LlmgwModelDown
        expr: |
          max by (job, model) (llmgw_replicas{state="serving"}) == 0
          and max by (job, model) (llmgw_replicas_wanted) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.model }} serves"
          description: "`llmgw ctl models` says why."
      - alert: LlmgwLastReplicaDraining
        expr: max by (job) (llmgw_problems{kind="last_replica",severity="critical"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A drain counts down to the last replica of {{ $value }} models, and nothing replaces it"
          description: "`llmgw ctl status` says when, and how to end the drain."
      - alert: LlmgwModelDegraded
        expr: |
          0 < max by (job, model) (llmgw_replicas{state="serving"})
          < max by (job, model) (llmgw_replicas_wanted)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value }} of the replicas of {{ $labels.model }} serve"
          description: "`llmgw ctl replicas` shows the others."
      - alert: LlmgwEndpointsDown
        expr: max by (job, model) (llmgw_endpoints{state="down"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of the endpoints of {{ $labels.model }} do not answer"
          description: "`llmgw ctl models` says which, and why."
      - alert: LlmgwReplicasUnplaced
        expr: max by (job, model) (llmgw_replicas_unplaced) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "There is no room for {{ $value }} replicas of {{ $labels.model }}"
          description: "`llmgw ctl explain-placement MODEL` says what is in the way."
      - alert: LlmgwGroupBudgetRunningOut
        expr: max by (job, kind) (llmgw_problems{kind=~"budget_low|budget_spent",severity="warning"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} groups have little or none of their tokens left: {{ $labels.kind }}"
          description: "`llmgw ctl budgets` says which, and when each renews."
      - alert: LlmgwRequestsFailing
        expr: |
          max by (job, model) (rate(llmgw_requests_total{outcome="failed"}[5m]))
          / sum by (job, model) (max without (instance) (rate(llmgw_requests_total[5m]))) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail"
          description: "See `llmgw ctl logs MODEL`."
      - alert: LlmgwFirstTokenSlow
        expr: |
          histogram_quantile(0.95,
            max by (job, model, le) (rate(llmgw_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 for {{ $labels.model }} waits over {{ $value | humanizeDuration }} for a token"
          description: "`llmgw ctl headroom` says how many more replicas would fit."
      - alert: LlmgwQueueStanding
        expr: max by (job, model) (llmgw_queue_depth) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model }} has not been empty for 15 minutes"
          description: "`llmgw ctl headroom` says how many more replicas would fit."
      - alert: LlmgwNoGateway
        expr: max by (job) (llmgw_problems{kind="gateway_silent",severity="critical"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is being heard from
          description: "See `systemctl status llmgw-gateway`."
      - alert: LlmgwGatewayOutOfDate
        expr: max by (job) (llmgw_problems{kind="gateway_out_of_date"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} gateways lack the present routes and keys, and may accept revoked keys"
          description: "`llmgw ctl status` names them, and says why."

  - name: llmgw-fleet
    rules:
      - alert: LlmgwNodesSilent
        expr: max by (job) (llmgw_problems{kind="node_silent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are not being heard from"
          description: "`llmgw ctl status` names them, and the models that are down with them."
      - alert: LlmgwNodesUnhealthy
        expr: max by (job) (llmgw_problems{kind="node_unhealthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are out of service because they are unhealthy"
          description: "`llmgw ctl status` says why."
      - alert: LlmgwGpuFault
        # It is critical while a model has no replica on a healthy GPU.
        expr: max by (job, severity) (llmgw_problems{kind="gpu_fault"}) > 0
        for: 10m
        annotations:
          summary: "{{ $value }} nodes have a GPU with a fault"
          description: "`llmgw ctl status` names each GPU, and what it needs."
      - alert: LlmgwNodeExporterDown
        expr: up{job="llmgw-nodes"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The node exporter of {{ $labels.node }} does not answer"
          description: "If the node is not meant to have one, set `node_exporter: false` in its agent.yaml."
      - alert: LlmgwDomainOverCap
        expr: max by (job, domain) (llmgw_domain_power_watts) > max by (job, domain) (llmgw_domain_power_cap_watts)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.domain }} counts {{ $value | humanize }}W, which is over its cap"
          description: "`llmgw ctl facility` shows what is measured and what is declared."
      - alert: LlmgwHoldStillDraining
        expr: max by (job) (llmgw_problems{kind="hold_draining"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A held domain has been draining for an hour
          description: "Do not power it off. `llmgw ctl operations` says what it waits for."
      - alert: LlmgwSlurmHandoverStuck
        # Not `reclaiming`, which lasts as long as the jobs do.
        expr: max by (job, phase) (llmgw_slurm_nodes{phase=~"lending|unknown"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Slurm has had nodes in the phase {{ $labels.phase }} for an hour"
          description: "`llmgw ctl slurm status` says what they wait for."
      - alert: LlmgwSlurmSetupFailing
        expr: max by (job) (llmgw_problems{kind="slurm_failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Slurm cannot be set up on every machine
          description: "`llmgw ctl slurm status` has the errors."
      - alert: LlmgwSlurmQueueUnread
        expr: max by (job) (llmgw_problems{kind="slurm_queue_unread"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No node is lent by demand, because Slurm's queue cannot be read
          description: "`llmgw ctl slurm status` says why."
      - alert: LlmgwSlurmJobsUnconfined
        expr: max by (job) (llmgw_problems{kind="slurm_unconfined"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Slurm confines no job, because some of its nodes lack cgroups
          description: "`llmgw ctl slurm status` names them."

  - name: llmgw-control
    rules:
      - alert: LlmgwServerDown
        expr: up{job="llmgw"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or cannot read its store"
          description: Models keep serving, but nothing is repaired, and with no server the other alerts are blind.
      - alert: LlmgwOperationsStalled
        expr: min by (job) (llmgw_operations_waiting) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Changes are stored, but no workflow takes them up
          description: Temporal is probably down. See the server's log.
      - alert: LlmgwRestoreWaiting
        expr: max by (job) (llmgw_problems{kind="restore_waiting"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A restore waits to be confirmed
          description: "`llmgw server confirm-restore --dry-run` lists how the nodes differ from the backup."
      - alert: LlmgwOperationsFailing
        # A drain or a hold fails only when an operator calls it off.
        expr: max by (job, kind) (increase(llmgw_operation_failures_total{kind!~"DrainNode|HoldDomain"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} operation has failed in the last 30 minutes"
          description: "`llmgw ctl events --kind system --since 1h` says why."
      - alert: LlmgwNeedsAttention
        # The kinds that no other alert tells of. It takes its severity from the list.
        expr: |
          max by (job, kind, severity) (
            llmgw_problems{kind=~"weights_lost|drain_blocked|hold_relabelled|location_clash|engine_failed|operation_asks"}
          ) > 0
        for: 15m
        annotations:
          summary: "Something needs attention: {{ $labels.kind }}"
          description: "`llmgw ctl status` says what, and how to mend it."
      - alert: LlmgwCertificateNotRenewed
        expr: min by (job, role) (llmgw_certificate_expiry_timestamp_seconds{role!="authority"}) - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} certificate has less than 7 days left"
          description: Certificates renew half way through their 30 days, so its holder cannot reach the server.
      - alert: LlmgwNotificationsFailing
        expr: max by (job) (llmgw_problems{kind="notify_failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A receiver takes none of llmgw's notifications
          description: "`llmgw ctl notify test` has the error."
      - alert: LlmgwSingleSignOnFailing
        expr: max by (job) (llmgw_problems{kind="sso_failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: llmgw cannot use its OpenID Connect issuer
          description: "`llmgw ctl status` has the error. Sessions, tokens and keys keep working meanwhile."
      - alert: LlmgwAccessEnding
        expr: max by (job) (llmgw_problems{kind="sso_access_ending"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: People must sign in again to keep their access
          description: "`llmgw ctl status` names them."
      - alert: LlmgwAuthorityEnding
        expr: min by (job) (llmgw_certificate_expiry_timestamp_seconds{role="authority"}) - time() < 90 * 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The cluster's certificate authority has less than 90 days left
          description: No node or gateway can connect after it ends.
