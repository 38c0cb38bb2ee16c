//go:build linux

package cluster

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/front"
)

type metrics struct {
	starts                 prometheus.Histogram
	restarts, requests     *prometheus.CounterVec
	clusters, phase, alert *prometheus.Desc
}

func newMetrics() *metrics {
	return &metrics{
		starts: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "berth_cluster_start_seconds", Help: "How long starts and wakes took.", Buckets: prometheus.ExponentialBuckets(0.5, 2, 9),
		}),
		restarts: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_member_restarts_total", Help: "Members that ended and were started again.",
		}, []string{"member"}),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_front_requests_total", Help: "Requests to the fronts, by what became of them.",
		}, []string{"outcome"}),
		clusters: prometheus.NewDesc("berth_clusters", "Clusters in each phase.", []string{"phase"}, nil),
		phase:    prometheus.NewDesc("berth_cluster_phase", "1 for a cluster's present phase.", []string{"namespace", "name", "phase"}, nil),
		alert:    prometheus.NewDesc("berth_cluster_alert", "1 if a cluster needs its operator.", []string{"namespace", "name"}, nil),
	}
}

func (m *metrics) countRequest(outcome front.Outcome) {
	m.requests.WithLabelValues(string(outcome)).Inc()
}

// Describe implements prometheus.Collector. It declares nothing, which leaves the collector unchecked.
func (r *Reconciler) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (r *Reconciler) Collect(out chan<- prometheus.Metric) {
	m := r.metrics
	m.starts.Collect(out)
	m.restarts.Collect(out)
	m.requests.Collect(out)
	_, spares := r.Spares()
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("berth_spares", "Spares that wait to be claimed.", nil, nil), prometheus.GaugeValue, float64(spares))

	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	var clusters api.ClusterList
	if err := r.Objects.List(ctx, &clusters); err != nil {
		out <- prometheus.NewInvalidMetric(m.clusters, err)
		return
	}
	collectBackups(out, clusters.Items)
	collectStores(out, clusters.Items)
	counts := map[api.Phase]float64{api.PhaseInitializing: 0, api.PhaseReady: 0, api.PhaseSleeping: 0, api.PhaseUnavailable: 0, api.PhaseDraining: 0}
	for _, cluster := range clusters.Items {
		alert := 0.0
		if cluster.Problem() != "" {
			alert = 1
		}
		counts[cluster.Phase()]++
		out <- prometheus.MustNewConstMetric(m.phase, prometheus.GaugeValue, 1, cluster.Namespace, cluster.Name, string(cluster.Phase()))
		out <- prometheus.MustNewConstMetric(m.alert, prometheus.GaugeValue, alert, cluster.Namespace, cluster.Name)
	}
	for phase, count := range counts {
		out <- prometheus.MustNewConstMetric(m.clusters, prometheus.GaugeValue, count, string(phase))
	}
}

func collectBackups(out chan<- prometheus.Metric, clusters []api.Cluster) {
	age := prometheus.NewDesc("berth_cluster_backup_age_seconds", "The age of a cluster's last good backup, if it has one.", []string{"namespace", "name"}, nil)
	failing := prometheus.NewDesc("berth_cluster_backup_failing", "1 if a schedule's last attempt failed.", []string{"namespace", "name", "schedule"}, nil)
	for _, c := range clusters {
		if at := c.Status.Backups.LastAt; at != nil {
			out <- prometheus.MustNewConstMetric(age, prometheus.GaugeValue, time.Since(at.Time).Seconds(), c.Namespace, c.Name)
		}
		for name, schedule := range c.Status.Backups.Schedules {
			value := 0.0
			if schedule.Problem != "" {
				value = 1
			}
			out <- prometheus.MustNewConstMetric(failing, prometheus.GaugeValue, value, c.Namespace, c.Name, name)
		}
	}
}

func collectStores(out chan<- prometheus.Metric, clusters []api.Cluster) {
	labels := []string{"namespace", "name"}
	stored := prometheus.NewDesc("berth_cluster_stored_bytes", "The size of a cluster's objects.", labels, nil)
	disk := prometheus.NewDesc("berth_cluster_disk_bytes", "The size of a cluster's table, with its history.", labels, nil)
	lag := prometheus.NewDesc("berth_cluster_compaction_lag", "Revisions that are compacted and not yet removed.", labels, nil)
	for _, c := range clusters {
		for desc, value := range map[*prometheus.Desc]int64{stored: c.Status.StoredBytes, disk: c.Status.DiskBytes, lag: c.Status.CompactionLag} {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), c.Namespace, c.Name)
		}
	}
}
