//go:build linux

package service

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto"
)

func TestPhaseFollowsTheSpecAtOnce(t *testing.T) {
	for _, test := range []struct {
		status, want            api.Phase
		stopped, stale, deleted bool
		reason, refusal         string
	}{
		{status: "", want: api.PhaseInitializing, refusal: "ClusterInitializing"},
		{status: api.PhaseSleeping, want: api.PhaseReady},
		{status: api.PhaseReady, stopped: true, stale: true, want: api.PhaseUnavailable, refusal: "ClusterNotRunning"},
		{status: api.PhaseUnavailable, stale: true, want: api.PhaseInitializing, refusal: "ClusterInitializing"},
		{status: api.PhaseUnavailable, want: api.PhaseUnavailable, refusal: "ClusterUnavailable"},
		{status: api.PhaseUnavailable, reason: api.ReasonOutOfMemory, want: api.PhaseUnavailable},
		{status: api.PhaseReady, deleted: true, want: api.PhaseDraining, refusal: "ClusterDraining"},
	} {
		c := &api.Cluster{Spec: api.ClusterSpec{Running: new(!test.stopped)}, Status: api.ClusterStatus{Phase: test.status}}
		c.Status.Conditions = []metav1.Condition{{Type: api.ConditionReady, Reason: test.reason}}
		if test.stale {
			c.Generation = 1
		}
		if test.deleted {
			c.DeletionTimestamp = new(metav1.Now())
		}
		if got, refusal := phaseOf(c), atproto.ErrorName(serving(c)); got != test.want || refusal != test.refusal {
			t.Errorf("%+v gives %s and %q", test, got, refusal)
		}
	}
}

func TestQuotaOfANewCluster(t *testing.T) {
	limits, token := quota.Limits{ClustersPerAccount: 3, StoredBytesPerAccount: 100}, records.Token{Kind: records.CIToken, ID: "t", MaxClusters: 1}
	plain, full := api.Cluster{}, api.Cluster{Status: api.ClusterStatus{StoredBytes: 50}}
	made := api.Cluster{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{api.TokenLabel: "t"}}}
	for i, test := range []struct {
		caller Caller
		held   []api.Cluster
		want   string
	}{
		{Caller{DID: "a"}, []api.Cluster{made, full}, "<nil>"},
		{Caller{DID: "a"}, []api.Cluster{made, plain, plain}, "3 clusters"},
		{Caller{DID: "a"}, []api.Cluster{full, full}, "100 B"},
		{Caller{DID: "a", Token: token}, []api.Cluster{plain, plain}, "<nil>"},
		{Caller{DID: "a", Token: token}, []api.Cluster{made}, "this token"},
		{Caller{DID: "a", Token: token}, []api.Cluster{plain, plain, plain}, "3 clusters"},
		{Caller{Token: token}, []api.Cluster{plain, plain, plain}, "<nil>"},
	} {
		if got := fmt.Sprint(checkQuota(limits, test.caller, test.held)); !strings.Contains(got, test.want) {
			t.Errorf("case %d gives %s, want %s", i, got, test.want)
		}
	}
}

func TestPhaseOfAJob(t *testing.T) {
	for _, test := range []struct {
		pod       core.PodPhase
		condition batch.JobConditionType
		want      string
	}{
		{core.PodPending, "", "Pending"}, {core.PodRunning, "", "Running"}, {core.PodRunning, batch.JobSuspended, "Running"},
		{core.PodSucceeded, batch.JobComplete, "Succeeded"}, {core.PodFailed, batch.JobFailureTarget, "Failed"},
	} {
		job := &batch.Job{Status: batch.JobStatus{Active: 1, Conditions: []batch.JobCondition{{Type: test.condition, Status: core.ConditionTrue}}}}
		if got := showJob(job, []tenant.Pod{{Phase: string(test.pod)}}).Phase; got != test.want {
			t.Errorf("%+v gives %s", test, got)
		}
	}
}

func TestANamesakeFollowsTheDeletion(t *testing.T) {
	event := func(instance string) Frame {
		return Frame{tenant.ClusterFrame, tenant.ClusterEvent{Cluster: tenant.Cluster{Name: "web", Instance: instance}}}
	}
	same := Frame{tenant.ClusterFrame, tenant.ClusterEvent{Cluster: tenant.Cluster{Name: "db"}}}
	got := differences(picture{"web z": event("old"), "db": same}, picture{"web a": event("new"), "db": same}, tenant.Mark{})
	if !reflect.DeepEqual(got, []Frame{event("old").marked(tenant.Mark{Deleted: true}), event("new")}) {
		t.Errorf("the frames are %+v", got)
	}
}

func TestAStreamThatIsNotReadEnds(t *testing.T) {
	unread := make(chan Frame, maxUnread)
	if err := push(unread, make([]Frame, 512)); err != nil {
		t.Fatal(err)
	}
	if err := push(unread, make([]Frame, 1)); atproto.ErrorName(err) != "ConsumerTooSlow" {
		t.Errorf("frame 513 gives %v", err)
	}
}

// FuzzManifest checks that nothing in a manifest can lead its request to another path of the apiserver.
func FuzzManifest(f *testing.F) {
	for _, seed := range [][3]string{{"apps/v1", "web", "team"}, {"v1/../..", "a", ""}, {"v1", "..", "a/b"}, {"../v1", "a%2f", "."}} {
		f.Add(fmt.Sprintf(`{"apiVersion": %q, "kind": "Pod", "metadata": {"name": %q}}`, seed[0], seed[1]), seed[2])
	}
	f.Fuzz(func(t *testing.T, manifest, namespace string) {
		head, err := readManifest(tenant.ApplyInput{Manifest: []byte(manifest), Namespace: namespace})
		if err != nil {
			return
		}
		segments := append(strings.SplitN(head.APIVersion, "/", 2), head.Name, head.Namespace)
		for _, segment := range segments {
			if segment == "." || segment == ".." || strings.ContainsAny(segment, "/%") || head.Name == "" {
				t.Errorf("%q was taken", segments)
			}
		}
	})
}
