package config_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
)

const gatewaySeed = `#cloud-config
berth:
  gateway:
    operator: did:web:op.example.org
    policy: Mutuals
    admit: [did:web:ann.example.org]
    endpoint: {url: "https://k8s.example.org/", acmeDirectory: "https://ca.example.org/dir"}
    sleepAfter: 10m
    quota: {clustersPerAccount: -1, storedPerAccount: 2Gi}
    ssh: {listen: ":2222", memory: 2Gi}
`

func TestSeedMakesAGateway(t *testing.T) {
	cfg, err := config.Parse([]byte("\ufeff" + strings.ReplaceAll(gatewaySeed, "\n", "\r\n")))
	if err != nil {
		t.Fatal(err)
	}
	spec, ssh := cfg.Gateway.Spec(cfg.Market.Access("")), cfg.Gateway.SSH.Spec("gateway")
	if spec.Admission.Policy != "mutuals" || spec.Ingress.URL != "https://k8s.example.org" || spec.Quota.ClustersPerAccount != -1 ||
		spec.Quota.StoredBytesPerAccount != 2<<30 || string(spec.Overrides["clusters"].Raw) != `{"sleepAfter":"10m0s"}` || ssh.Size.MemoryMiB != 2048 {
		t.Errorf("got %+v and %+v", spec, ssh)
	}
}

func TestFaultsInAGatewayAreNamed(t *testing.T) {
	for _, test := range [][3]string{
		{"    operator:", "    #", "your own account"}, {"did:web:op", "op", "not a DID"}, {"Mutuals", "anyone", "gateway.policy"}, {"did:web:ann", "ann", "admit[0]"},
		{"    endpoint:", "    #", "set sharedPort"}, {"{url:", "{dispatcher: true, url:", "read kubeconfigs"}, {"-1", "-2", "no limit"},
		{"Account: 2Gi", "Account: 2", "with its unit"}, {`":2222"`, "here", "gateway.ssh.listen"},
	} {
		if _, err := config.Parse([]byte(strings.Replace(gatewaySeed, test[0], test[1], 1))); err == nil || !strings.Contains(err.Error(), test[2]) {
			t.Errorf("with %q: got %v, want %s", test[1], err, test[2])
		}
	}
}
