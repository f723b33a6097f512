# Prometheus alerts for the feature `metrics`. operations.md has the runbook.
# Thresholds that depend on your service are marked.
groups:
  - name: onceward
    rules:
      - alert: OncewardKeysInDoubt
        # Longer than a reconciler needs, if you run one.
        expr: onceward_keys_in_doubt > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Work may or may not have happened. See "Keys in doubt" in the runbook.
      - alert: OncewardKeysGivenUp
        expr: onceward_keys_given_up > 0
        labels: {severity: page}
        annotations:
          summary: A reconciler has stopped trying a key in doubt. `onceward list --given-up` finds it.
      - alert: OncewardClientToldOutcomeUnknown
        expr: increase(onceward_claims_total{outcome="in_doubt"}[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: A client is retrying a key in doubt. See "Keys in doubt" in the runbook.
      - alert: OncewardDoubtExpired
        expr: increase(onceward_doubts_expired_total[10m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: A key expired before it was settled, so a retry runs its work again. The log names it.
      - alert: OncewardResultNotStored
        expr: increase(onceward_results_not_stored_total[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: Work was done, and its result was not stored. The log names the key.
      - alert: OncewardRanUnprotected
        expr: increase(onceward_unprotected_total[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: Requests ran without their keys while the store was down. Look for duplicates.
      - alert: OncewardClaimsFail
        expr: increase(onceward_claims_total{outcome="error"}[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: Claims are refused. The log has the error, and the runbook its remedy.
      - alert: OncewardKeysReused
        expr: >-
          sum without (outcome) (rate(onceward_claims_total{outcome="mismatched"}[15m]))
          > 0.01 * sum without (outcome) (rate(onceward_claims_total[15m]))
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Over 1% of claims reuse a key for another request, which is a client's bug.
      - alert: OncewardClaimStuck
        # Longer than your longest handler.
        expr: onceward_oldest_open_claim_seconds > 600
        labels: {severity: ticket}
        annotations:
          summary: A handler hangs. `onceward list --status in_progress` finds its key.
      - alert: OncewardSyncsSlow
        # About ten times what `onceward bench` shows on your disk.
        expr: rate(onceward_sync_seconds_sum[5m]) / rate(onceward_sync_seconds_count[5m]) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The disk is slow to sync, and every request waits for it twice.
      - alert: OncewardCheckpointsBehind
        expr: onceward_checkpoint_lag_bytes > 9e6
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The journal is nearly full. At 12 MiB, writes wait for the archive.
      - alert: OncewardSweepBehind
        expr: onceward_sweep_lag_seconds > 60
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Expired records are not being freed.
      - alert: OncewardErasureBehind
        # Longer than your longest backup. Raise it if erasures never pause.
        expr: onceward_pending_erasures > 0
        for: 6h
        labels: {severity: ticket}
        annotations:
          summary: Erased results are still on the disk. See "Erasure" in the runbook.
      - alert: OncewardNotDurable
        expr: onceward_synced == 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Writes are answered before they are on a disk, so a power cut can lose keys.
