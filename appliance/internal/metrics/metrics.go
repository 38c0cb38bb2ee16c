//go:build linux

// Package metrics is the Prometheus collector of an appliance's clusters.
package metrics

import (
	"context"
	"time"

	"github.com/berth/berth/components/process"

	"github.com/prometheus/client_golang/prometheus"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// Clusters counts events, and reads the rest from the Cluster objects at each scrape.
type Clusters struct {
	Starts             prometheus.Histogram
	Restarts, Requests *prometheus.CounterVec
	Waits              prometheus.Counter

	objects client.Reader
	spares  func() (all, ready int)
	usage   Usage
}

// Usage returns what an instance takes of this host.
type Usage func(instance string) (controlPlane, localNodes process.Usage)

// New returns a collector that has counted nothing.
func New(objects client.Reader, spares func() (all, ready int), usage Usage) *Clusters {
	return &Clusters{
		objects: objects, spares: spares, usage: usage,
		Starts: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "berth_cluster_start_seconds", Help: "How long starts and wakes took.", Buckets: prometheus.ExponentialBuckets(0.5, 2, 9),
		}),
		Restarts: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_member_restarts_total", Help: "Control-plane processes that exited and were started again.",
		}, []string{"member"}),
		Requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_front_requests_total", Help: "Requests to the clusters' API proxies, by outcome.",
		}, []string{"outcome"}),
		Waits: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "berth_share_wait_seconds_total", Help: "How long requests waited because their cluster was over its share of the processors.",
		}),
	}
}

// Describe implements prometheus.Collector. It declares nothing, which leaves the collector unchecked.
func (m *Clusters) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *Clusters) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, labels ...string) func(float64, ...string) {
		desc := prometheus.NewDesc(name, help, labels, nil)
		return func(value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
		}
	}
	m.Starts.Collect(out)
	m.Restarts.Collect(out)
	m.Requests.Collect(out)
	m.Waits.Collect(out)
	_, spares := m.spares()
	gauge("berth_spares", "Spares that are ready for a new cluster.")(float64(spares))

	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	var clusters api.ClusterList
	if err := m.objects.List(ctx, &clusters); err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewDesc("berth_clusters", "", nil, nil), err)
		return
	}
	var (
		total   = gauge("berth_clusters", "Clusters in each phase.", "phase")
		phase   = gauge("berth_cluster_phase", "1 for a cluster's present phase.", "namespace", "name", "phase")
		alert   = gauge("berth_cluster_alert", "1 if a cluster needs its operator.", "namespace", "name")
		reason  = gauge("berth_cluster_alert_reason", "1 for each reason why a cluster needs its operator.", "namespace", "name", "reason")
		memory  = gauge("berth_cluster_memory_bytes", "The memory of a cluster's processes on this host, without the page cache.", "namespace", "name", "part")
		cpu     = prometheus.NewDesc("berth_cluster_cpu_seconds_total", "The processor time of a cluster's processes on this host.", []string{"namespace", "name", "part"}, nil)
		ready   = gauge("berth_cluster_nodes_ready", "A cluster's nodes that are ready.", "namespace", "name")
		pending = gauge("berth_cluster_pods_pending", "A cluster's pods that have no node.", "namespace", "name")
		stored  = gauge("berth_cluster_stored_bytes", "The size of a cluster's objects.", "namespace", "name")
		disk    = gauge("berth_cluster_disk_bytes", "The size of a cluster's table, with its history.", "namespace", "name")
		lag     = gauge("berth_cluster_compaction_lag", "Revisions that are compacted and not yet removed.", "namespace", "name")
		age     = gauge("berth_cluster_backup_age_seconds", "The age of a cluster's last good backup, if it has one.", "namespace", "name")
		failing = gauge("berth_cluster_backup_failing", "1 if a schedule's last attempt failed.", "namespace", "name", "schedule")
		volume  = gauge("berth_volume_info", "1 for a volume's claim, and for the node that has it, if any.", "namespace", "name", "volume", "claim", "node")
		size    = gauge("berth_volume_size_bytes", "How much a volume can hold.", "namespace", "name", "volume")
		used    = gauge("berth_volume_used_bytes", "How much a volume takes of the appliance's disk.", "namespace", "name", "volume")
		problem = gauge("berth_volume_problem", "1 if a volume cannot be used, or its I/O waits.", "namespace", "name", "volume")
	)
	counts := map[api.Phase]float64{api.PhaseInitializing: 0, api.PhaseReady: 0, api.PhaseSleeping: 0, api.PhaseUnavailable: 0, api.PhaseDraining: 0}
	for _, c := range clusters.Items {
		counts[c.Phase()]++
		phase(1, c.Namespace, c.Name, string(c.Phase()))
		alert(oneIfSet(c.Problem()), c.Namespace, c.Name)
		for _, word := range c.ProblemReasons() {
			reason(1, c.Namespace, c.Name, word)
		}
		if c.Status.Instance != "" {
			controlPlane, localNodes := m.usage(c.Status.Instance)
			for part, usage := range map[string]process.Usage{"control-plane": controlPlane, "local-nodes": localNodes} {
				memory(float64(usage.Memory), c.Namespace, c.Name, part)
				out <- prometheus.MustNewConstMetric(cpu, prometheus.CounterValue, usage.CPU.Seconds(), c.Namespace, c.Name, part)
			}
		}
		ready(float64(c.Status.Nodes.Ready), c.Namespace, c.Name)
		pending(float64(c.Status.Nodes.Pending), c.Namespace, c.Name)
		stored(float64(c.Status.StoredBytes), c.Namespace, c.Name)
		disk(float64(c.Status.DiskBytes), c.Namespace, c.Name)
		lag(float64(c.Status.CompactionLag), c.Namespace, c.Name)
		if at := c.Status.Backups.LastAt; at != nil {
			age(time.Since(at.Time).Seconds(), c.Namespace, c.Name)
		}
		for name, schedule := range c.Status.Backups.Schedules {
			failing(oneIfSet(schedule.Problem), c.Namespace, c.Name, name)
		}
		for _, v := range c.Status.Volumes {
			volume(1, c.Namespace, c.Name, v.Name, v.Claim, v.Node)
			size(float64(v.SizeBytes), c.Namespace, c.Name, v.Name)
			used(float64(v.UsedBytes), c.Namespace, c.Name, v.Name)
			problem(oneIfSet(v.Problem), c.Namespace, c.Name, v.Name)
		}
	}
	for phase, count := range counts {
		total(count, string(phase))
	}
}

func oneIfSet(problem string) float64 { return float64(min(len(problem), 1)) }
