package lifecycle

import (
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/refusal"
)

// wakeLead is how long before a CronJob's time its cluster starts.
const wakeLead = 15 * time.Second

// NodesNeedCluster says why a cluster's nodes keep it awake, or returns "".
func NodesNeedCluster(cluster *api.Cluster) string {
	switch nodes := cluster.Status.Nodes; {
	case cluster.Spec.SleepWorkloads && nodes.Joined > 0:
		return "a machine has joined it, which it cannot give up"
	case cluster.Spec.SleepWorkloads && nodes.RentedVolumes.Count > 0:
		return "a rented node has a local volume"
	case cluster.Spec.SleepWorkloads:
	case cluster.Spec.Nodes.Local > 0:
		return "it has local nodes, and no --sleep-workloads"
	case cluster.Spec.Nodes.Min > 0:
		return "it keeps a minimum number of nodes"
	case cluster.Status.Nodes.Claims > 0:
		return "it has a claim for a node"
	}
	return ""
}

// UntilIdle returns how long it takes until a cluster has been without requests and work for sleepAfter.
func UntilIdle(now, lastRequest, lastWork time.Time, sleepAfter time.Duration) time.Duration {
	return sleepAfter - min(now.Sub(lastRequest), now.Sub(lastWork))
}

// StaysAwake reports whether an idle cluster has work now, or a CronJob so soon that sleeping is not worth it.
func StaysAwake(now time.Time, pending string, nextCronJob time.Time) bool {
	return pending != "" || !nextCronJob.IsZero() && nextCronJob.Sub(now) < 2*wakeLead
}

// WakeAt returns when a sleeping cluster must start for its next CronJob, or nil if it has none.
func WakeAt(nextCronJob time.Time) *metav1.Time {
	if nextCronJob.IsZero() {
		return nil
	}
	return new(metav1.NewTime(nextCronJob.Add(-wakeLead)))
}

// CheckSleepRequest returns why a user may not put a cluster to sleep now, whatever its work, or nil.
func CheckSleepRequest(cluster *api.Cluster, serving, rollingOut bool) error {
	switch phase := cluster.Status.Phase; {
	case phase != api.PhaseReady || !serving || !cluster.IsRunning() || cluster.DeletionTimestamp != nil:
		return refusal.New(http.StatusConflict, "cluster %s is %s, and only a Ready one can be put to sleep", cluster.Name, phase)
	case rollingOut:
		return refusal.New(http.StatusConflict, "cluster %s is being upgraded: try again when that is done", cluster.Name)
	}
	return nil
}
