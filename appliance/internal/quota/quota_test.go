package quota_test

import (
	"math"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/quota"
)

const (
	prod  = "profile: prod, admission: {operator: 'did:web:op.test'}, ingress: {sharedPort: true}, "
	local = "profile: market-network, identity: {handle: g.test, passwordRef: p}, network: {ingressHost: m.internal}, "
	lent  = "profile: requester, requesterRef: {name: lender}, "
	ann   = "did:web:ann.test"
)

func gateway(t *testing.T, spec string) *api.Gateway {
	t.Helper()
	g := &api.Gateway{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "gate", UID: "0123456789"}}
	if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &g.Spec); err != nil {
		t.Fatal(err)
	}
	return g
}

func TestFaultsAreNamed(t *testing.T) {
	for _, test := range [][2]string{
		{prod, ""}, {local, ""}, {lent, ""},
		{prod + `options: {node-policy: under-4-cpus, node-policy-args: '{"maxCpus": "2"}', node-download-base: 'https://a.test/'}`, ""},
		{prod + "overrides: {clusters: {sleepAfter: 10m}, accountRequesters: {policy: open}}", ""},
		{"profile: staging", "no profile"}, {"profile: prod, ingress: {sharedPort: true}", "no operator"},
		{"profile: prod, admission: {operator: 'did:web:op.test'}", "need an address"},
		{strings.Replace(prod, "sharedPort", "dispatcher", 1), "read kubeconfigs"}, {strings.Replace(prod, "did:web:", "", 1), "not a DID"},
		{"profile: market-network", "local market"}, {local + "requesterRef: {name: a}", "under the profile market-network"},
		{local + "admission: {policy: under-4-cpus}", "admission.policy"}, {lent + "ingress: {sharedPort: true}", "only this machine"},
		{prod + "options: {colour: red}", "no option"}, {prod + "options: {node-policy: anyone}", "node-policy"},
		{prod + "options: {node-policy-args: '[1]'}", "in JSON"}, {prod + "options: {downloads-dir: here}", "absolute"},
		{prod + "options: {node-download-base: 'https://a.test/$(x)'}", "node-download-base"},
		{prod + "clusterProvider: {scaleHold: 0s}", "scaleHold"}, {prod + "clusterProvider: {scaleMaxNodes: 0}", "scaleMaxNodes"},
		{prod + "clusterProvider: {scalePodsPerNode: 0}", "scalePodsPerNode"},
		{prod + "overrides: {vault: {}}", "no component"}, {prod + "overrides: {requester: {polcy: open}}", "polcy"},
		{prod + "overrides: {clusters: {account: 'did:web:b.test'}}", "sets account itself"},
	} {
		if err := quota.CheckGateway(gateway(t, test[0])); (err == nil) != (test[1] == "") || err != nil && !strings.Contains(err.Error(), test[1]) {
			t.Errorf("%s gives %v, want %q", test[0], err, test[1])
		}
	}
}

func TestWhoRents(t *testing.T) {
	own, granted := api.RequesterRef{Namespace: "ns", Name: "gate"}, api.RequesterRef{Namespace: api.Namespace(ann), Name: "gateway-01234567"}
	for _, test := range []struct {
		spec, account string
		want          api.RequesterRef
	}{
		{prod, ann, granted}, {prod, "", api.RequesterRef{}}, {local, ann, own}, {lent, ann, api.RequesterRef{Namespace: "ns", Name: "lender"}},
		{prod + "identity: {handle: g.test, passwordRef: p}", "", own}, {prod + "identity: {handle: g.test, passwordRef: p}", ann, granted},
	} {
		if got := quota.ForAccount(gateway(t, test.spec), test.account); got.Nodes.Requester != test.want || got.NeedsGrant != (test.want == granted) || got.Blocked != nil {
			t.Errorf("%s gives %q the settings %+v, want the requester %v", test.spec, test.account, got, test.want)
		}
	}
}

func TestNothingIsRentedUnlessAllIsWell(t *testing.T) {
	for spec, want := range map[string]string{"suspend: true": "suspended", "stopped: true": "suspended", "options: {node-policy: anyone}": "failed"} {
		if got := quota.ForAccount(gateway(t, prod+spec), ann).Blocked; got == nil || !strings.Contains(got.Error(), want) {
			t.Errorf("%s gives %v, want %s", spec, got, want)
		}
	}
}

func TestQuotasHaveDefaultsAndCanBeLifted(t *testing.T) {
	got := quota.LimitsOf(api.GatewayQuota{Contracts: -1, ClustersPerAccount: 2})
	if quota.ForStatus(got.Contracts) != -1 || got.ClustersPerAccount != 2 || got.ContractsPerRequester != 64 || got.ClaimsPerCluster != 64 {
		t.Errorf("got %+v", got)
	}
}

func TestAMissingGatewayLiftsNoQuota(t *testing.T) {
	objects := fake.NewClientBuilder().WithScheme(api.NewScheme()).Build()
	for last, want := range map[int64]int64{0: 1 << 30, 5 << 20: 5 << 20, -1: math.MaxInt64} {
		cluster := api.NewCluster("web", ann)
		cluster.Spec.Gateway, cluster.Status.AccountQuota = api.GatewayRef{Namespace: "ns", Name: "gate"}, last
		got, err := quota.ForCluster(t.Context(), objects, cluster)
		if err != nil || got.Limits.StoredBytesPerAccount != want || !got.GatewayMissing || got.Blocked == nil {
			t.Errorf("after a quota of %d the settings are %+v, want %d bytes: %v", last, got, want, err)
		}
	}
}
