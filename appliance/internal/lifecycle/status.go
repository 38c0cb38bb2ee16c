package lifecycle

import (
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

const (
	// Finalizer keeps a deleted Cluster until its instance is destroyed.
	Finalizer = api.Group + "/teardown"
	// maxMessage bounds a message in the status, which may quote a tenant's webhook.
	maxMessage = 2000
)

// NewStatus returns the status of a cluster that has just been given an instance.
func NewStatus(instance, version string) api.ClusterStatus {
	return api.ClusterStatus{Phase: api.PhaseInitializing, Instance: instance, Slot: "a", Version: version, NodeExpiry: new(int64(0))}
}

// SetCondition adds a condition to a cluster's status, or updates it.
func SetCondition(cluster *api.Cluster, condition string, isTrue bool, reason, message string) {
	status := metav1.ConditionFalse
	if isTrue {
		status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&cluster.Status.Conditions, metav1.Condition{
		Type: condition, Status: status, Reason: reason, ObservedGeneration: cluster.Generation, Message: Truncate(message),
	})
}

// Truncate makes a message fit into a status.
func Truncate(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), maxMessage)], "")
}
