//go:build linux

package tenantvault

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/externalsecrets"
)

// A fakeRuntime keeps, across daemons, whether the vault is set up in the cluster.
type fakeRuntime struct {
	steps          *controllertest.Steps
	setUp, running bool
	err            error
}

func (r *fakeRuntime) Start(*registry.Entry) (Server, error) {
	err := r.steps.Do(func() error {
		r.setUp, r.running = true, true
		return nil
	})
	return r, err
}

func (r *fakeRuntime) Remove(context.Context, *registry.Entry) error {
	return r.steps.Do(func() error {
		r.setUp = false
		return nil
	})
}

func (r *fakeRuntime) ServeVault(w http.ResponseWriter, _ *http.Request, _ apiproxy.VaultCaller) {
	w.WriteHeader(http.StatusTeapot)
}
func (r *fakeRuntime) State() (int, externalsecrets.Health, error) { return 7, healthOf(r.err), r.err }
func (r *fakeRuntime) Stop()                                       { r.running = false }

func TestDecide(t *testing.T) {
	for _, row := range []struct {
		wanted, running, hasCondition bool
		want                          step
	}{
		{true, false, false, start}, {true, false, true, start}, {true, true, true, nothing},
		{false, true, true, remove}, {false, false, true, remove}, {false, false, false, nothing},
	} {
		if got := decide(row.wanted, row.running, row.hasCondition); got != row.want {
			t.Errorf("%+v gives %v", row, got)
		}
	}
}

func TestTheVaultFollowsItsClusterThroughCrashes(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		synctest.Test(t, func(t *testing.T) {
			runtime, entry := &fakeRuntime{steps: steps}, &registry.Entry{Instance: &controlplane.Instance{ID: "id"}}
			c, stored := &Controller{Runtime: runtime}, &api.Cluster{Status: api.ClusterStatus{Instance: "id"}}
			// expect reconciles as the cluster controller does, until that ends without a crash.
			expect := func(kind registry.Kind, wantReason string, wantStatus int) {
				t.Helper()
				for {
					cluster := stored.DeepCopy()
					_ = c.InstanceChanged(t.Context(), registry.Event{Kind: kind, Entry: entry, Cluster: cluster})
					c.UpdateStatus(cluster, false)
					if steps.Do(func() error { stored = cluster; return nil }) == nil {
						break
					}
					steps.Restart()
					c = &Controller{Runtime: runtime}
				}
				answer := httptest.NewRecorder()
				c.Of("id").ServeVault(answer, httptest.NewRequest(http.MethodGet, "/v1/secret", nil), apiproxy.VaultCaller{Admin: true})
				if reason := stored.Condition(api.ConditionVaultReady).Reason; reason != wantReason || answer.Code != wantStatus {
					t.Fatalf("the reason is %q and the answer %d, want %q and %d", reason, answer.Code, wantReason, wantStatus)
				}
			}
			expect(registry.Serving, "", http.StatusBadRequest)
			stored.Spec.Vault = true
			expect(registry.Paused, api.ReasonVaultWaiting, http.StatusServiceUnavailable)
			expect(registry.Serving, api.ReasonVaultServing, http.StatusTeapot)
			runtime.err = errors.New("it is broken")
			expect(registry.Serving, api.ReasonVaultFailed, http.StatusTeapot)
			runtime.err = externalsecrets.ErrStarting
			expect(registry.Serving, api.ReasonVaultWaiting, http.StatusTeapot)
			expect(registry.Stopping, api.ReasonVaultWaiting, http.StatusServiceUnavailable)
			if runtime.running {
				t.Error("the vault runs in a cluster that has stopped")
			}
			stored.Spec.Vault = false
			expect(registry.Serving, "", http.StatusBadRequest)
			if runtime.setUp || len(stored.Status.Members) != 0 {
				t.Errorf("the condition went before the vault: %+v", stored.Status)
			}
		})
	})
}
