package config_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

const bidderSeed = `#cloud-config
berth:
  market:
    bidder:
      handle: "@Rack7.example.org"
      password: abcd-efgh-ijkl-mnop
      trust: [did:web:ann.example.org]
      comms: xrpc
      endpoint: {url: "https://rack7.example.org/", acmeDirectory: "https://ca.example.org/dir"}
      sell: {cpus: 6, memory: 24Gi, cpuOvercommit: 1.15, perRequester: {cpus: 2}}
`

func TestSeedMakesABidder(t *testing.T) {
	cfg, err := config.Parse([]byte(bidderSeed))
	if err != nil {
		t.Fatal(err)
	}
	spec, sale := cfg.Market.Spec(cfg.Market.Bidder.Party, "path", ""), cfg.Market.Bidder.Sell.Spec()
	if spec.Account.Handle != "rack7.example.org" || spec.Comms != api.CommsXRPC || spec.Endpoint.URL != "https://rack7.example.org" ||
		sale != (api.Sale{CPUs: 6, MemoryMiB: 24 << 10, CPUOvercommitPercent: 115, PerRequester: api.Capacity{CPUs: 2}}) {
		t.Errorf("got %+v and %+v", spec, sale)
	}
	shown, _ := json.Marshal(cfg.Redacted())
	if strings.Contains(string(shown), "abcd") || cfg.Market.Bidder.Password != "abcd-efgh-ijkl-mnop" {
		t.Errorf("the password is shown, or lost: %s", shown)
	}
	if again, err := config.Parse(shown); err != nil || again.Market.Bidder.Sell != cfg.Market.Bidder.Sell {
		t.Errorf("what is shown reads back as %+v, %v", again, err)
	}
}

func TestFaultsInAMarketAreNamed(t *testing.T) {
	for _, test := range [][3]string{
		{"@Rack7.example.org", "rack7", "market.bidder.handle"}, {"abcd-efgh-ijkl-mnop", "", "app password"}, {"did:web:ann", "ann", "trust[0]"},
		{"xrpc", "firehose", "needs a relay"}, {"24Gi", "24", "with its unit"}, {"1.15", "0.5", "from 1 to 64"}, {"https://rack7", "http://rack7", "endpoint.url"},
		{"      endpoint:", "      #", "need an endpoint"}, {"{url:", "{dispatcher: true, url:", "replaces"},
	} {
		if _, err := config.Parse([]byte(strings.Replace(bidderSeed, test[0], test[1], 1))); err == nil || !strings.Contains(err.Error(), test[2]) {
			t.Errorf("with %q: got %v, want %s", test[1], err, test[2])
		}
	}
}
