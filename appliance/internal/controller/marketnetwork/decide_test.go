//go:build linux

package marketnetwork

import (
	"errors"
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
)

func TestSummarize(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*facts)
		want   string
	}{
		"all is well":           {func(*facts) {}, "Ready []"},
		"no port":               {func(f *facts) { f.failure, f.running = errors.New("taken"), false }, "Failed [Waiting Probe]"},
		"a silent service":      {func(f *facts) { f.components[0].Problem = "timeout" }, "Pending [Waiting Probe]"},
		"an app is starting":    {func(f *facts) { f.apps[0].Phase = api.AppPending }, "Pending [Probe]"},
		"an app is stopped":     {func(f *facts) { f.apps[0].Phase, f.spec.Apps[0].Stopped = api.AppPending, true }, "Ready []"},
		"an app is suspended":   {func(f *facts) { f.apps[0].Phase, f.spec.Apps[0].Suspend = api.AppSuspended, true }, "Ready []"},
		"an app is not applied": {func(f *facts) { f.apps[0].applied = false }, "Pending [RootNotServed Probe]"},
		"a stranger's object":   {func(f *facts) { f.apps[0].applied, f.apps[0].foreign = false, true }, "Pending [Apart RootNotServed Probe]"},
		"a sealed vault":        {func(f *facts) { f.awaited, f.running = errors.New("sealed"), false }, "Pending [Waiting Probe]"},
		"a machine is away":     {func(f *facts) { f.apps[0].Phase, f.spec.Apps[0].Remote = api.AppPending, true }, "Ready []"},
		"a gateway has failed":  {func(f *facts) { f.apps[0].Phase = api.AppFailed }, "Pending [Probe]"},
		"a bad listener":        {func(f *facts) { f.misconfigured = errors.New("taken") }, "Failed []"},
		"one PDS is not reached": {func(f *facts) {
			f.spec.Ingress.Address, f.outside = "192.0.2.1", []api.NetworkComponent{{Name: "alice"}, {Name: "bob", Problem: "no certificate"}}
		}, "Pending [Endpoints Probe Probe]"},
		"suspending":    {func(f *facts) { f.spec.Suspend, f.apps[0].Message = true, notObserved }, "Pending [Suspended]"},
		"suspended":     {func(f *facts) { f.spec.Suspend, f.apps[0].Phase = true, api.AppSuspended }, "Suspended [Suspended]"},
		"never started": {func(f *facts) { f.spec.Suspend, f.running = true, false }, "Suspended [Waiting Suspended]"},
	} {
		f := facts{
			spec: api.MarketNetworkSpec{Apps: []api.NetworkApp{{Name: "a"}}}, running: true, components: []api.NetworkComponent{{Name: "plc"}},
			apps: []appFacts{{NetworkAppStatus: api.NetworkAppStatus{Name: "a", Phase: api.AppReady}, applied: true}},
		}
		c.change(&f)
		v := summarize(f)
		var reasons []string
		for _, condition := range v.conditions {
			if condition.Status != metav1.ConditionTrue {
				reasons = append(reasons, condition.Reason)
			}
		}
		if got := fmt.Sprint(v.phase, " ", reasons); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestRequestersLeaveFirst(t *testing.T) {
	both := []api.NetworkAppStatus{{Kind: api.KindBidder}, {Kind: api.KindRequester}}
	if next := nextToDelete(both, time.Minute); len(next) != 1 || next[0] != both[1] {
		t.Errorf("at first %v leave", next)
	}
	if next := nextToDelete(both[:1], 0); len(next) != 1 {
		t.Errorf("after the requesters %v leave", next)
	}
	if next := nextToDelete(both, releaseTimeout); len(next) != 2 {
		t.Errorf("when a requester is stuck %v leave", next)
	}
}

func TestAnAppThatChangesKindIsAnother(t *testing.T) {
	network := &api.MarketNetwork{Spec: api.MarketNetworkSpec{Apps: []api.NetworkApp{{Name: "a", Kind: api.KindBidder}, {Name: "b", Kind: api.KindBidder}}}}
	network.Status.Apps = []api.NetworkAppStatus{
		{Name: "b", Kind: api.KindBidder, Namespace: "--b", DID: "kept"}, {Name: "a", Kind: api.KindRequester, Namespace: "--a", DID: "old"},
	}
	if apps := listApps(network); len(apps) != 3 || apps[0].DID != "" || apps[1].DID != "kept" || apps[2].DID != "old" {
		t.Errorf("the status lists %v", apps)
	}
}

func TestAGatewayAdmitsNoInvitedMachine(t *testing.T) {
	network := &api.MarketNetwork{Spec: api.MarketNetworkSpec{Apps: []api.NetworkApp{
		{Name: "gateway", Kind: api.KindGateway}, {Name: "seller", Kind: api.KindBidder}, {Name: "far", Kind: api.KindRequester, Remote: true},
	}}}
	network.Status.Apps = listApps(network)
	for i, app := range network.Status.Apps {
		network.Status.Apps[i].DID = app.Name
	}
	if got := fmt.Sprint(admissionOf(network, network.Spec.Apps[0])); got != "{ only-me [gateway seller]}" {
		t.Errorf("the gateway admits %s", got)
	}
}
