# Prometheus alert rules for Berth. They expect a scrape job named berth.
groups:
  - name: berth
    rules:
      - alert: BerthDown
        expr: up{job="berth"} == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Berth at {{ $labels.instance }} does not answer"}
      - alert: BerthClusterProblem
        expr: berth_cluster_alert_reason == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Cluster {{ $labels.name }} has the problem {{ $labels.reason }}: run berth cluster get {{ $labels.name }}"}
      - alert: BerthClusterSlowToStart
        expr: berth_cluster_phase{phase="Initializing"} == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Cluster {{ $labels.name }} has been starting for 10 minutes"}
      - alert: BerthPodsPending
        expr: berth_cluster_pods_pending > 0 and on (instance, namespace, name) berth_cluster_phase{phase="Ready"} == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Pods of cluster {{ $labels.name }} have had no node for 30 minutes"}
      - alert: BerthBackupOld
        expr: berth_cluster_backup_age_seconds > 2 * 86400 and on (instance, namespace, name) berth_cluster_backup_failing == 1
        labels: {severity: critical}
        annotations: {summary: "Backups of cluster {{ $labels.name }} fail, and the last good one is over two days old"}
      - alert: BerthVolumeProblem
        expr: berth_volume_problem == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Volume {{ $labels.volume }} of cluster {{ $labels.name }} cannot be used"}
      - alert: BerthMembersRestarting
        expr: increase(berth_member_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "A {{ $labels.member }} keeps exiting: run berth status"}
