//go:build linux

package cluster

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth/berth/appliance/api"
)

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
