package config_test

import (
	"encoding/json"
	"slices"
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
		{"@Rack7.example.org", "rack7", "market.bidder.handle"}, {"abcd-efgh-ijkl-mnop", "", "app password"}, {"did:web:ann.example.org", "ann", "trust[0]"},
		{"xrpc", "firehose", "needs a relay"}, {"24Gi", "24", "with its unit"}, {"1.15", "0.5", "from 1 to 64"}, {"https://rack7", "http://rack7", "endpoint.url"},
		{"      endpoint:", "      #", "need an endpoint"}, {"{url:", "{dispatcher: true, url:", "replaces"},
	} {
		if _, err := config.Parse([]byte(strings.Replace(bidderSeed, test[0], test[1], 1))); err == nil || !strings.Contains(err.Error(), test[2]) {
			t.Errorf("with %q: got %v, want %s", test[1], err, test[2])
		}
	}
}

const publicSeed = `market:
  network: Public
  bidder: {handle: seller.bsky.social, password: x, comms: firehose}
  requester: {handle: buyer.bsky.social, password: x, trust: ["@Seller.bsky.social", " did:web:Example.org"]}
`

func TestThePublicNetworkSuppliesWhatIsUnset(t *testing.T) {
	cfg, err := config.Parse([]byte(publicSeed))
	if err != nil {
		t.Fatal(err)
	}
	for _, party := range []config.Party{cfg.Market.Bidder.Party, *cfg.Market.Requester} {
		spec := cfg.Market.Spec(party, "path", "")
		if spec.Endpoint != (api.MarketEndpoint{Iroh: true}) || len(spec.Network.Relays) != 2 || len(spec.Network.Streams) != 3 {
			t.Errorf("%s got %+v", party.Handle, spec)
		}
	}
	if got := cfg.Market.Requester.Trust; !slices.Equal(got, []string{"seller.bsky.social", "did:web:Example.org"}) {
		t.Errorf("the requester trusts %q", got)
	}
	if saved, _ := json.Marshal(cfg); strings.Contains(string(saved), "bsky.network") || strings.Contains(string(saved), "iroh") {
		t.Errorf("the network's defaults would be saved: %s", saved)
	}

	own := strings.Replace(publicSeed, "comms: firehose", "endpoint: {sharedPort: true}", 1) + "  relays: [https://relay.example.org]\n"
	if cfg, err = config.Parse([]byte(own + "sharedPort: {url: 'https://example.org', acmeDirectory: 'https://example.org/acme'}")); err != nil {
		t.Fatal(err)
	}
	if spec := cfg.Market.Spec(cfg.Market.Bidder.Party, "path", ""); spec.Endpoint.Iroh || len(spec.Network.Relays) != 1 || len(spec.Network.Streams) != 3 {
		t.Errorf("with its own endpoint and relay, the bidder got %+v", spec)
	}
	if _, err := config.Parse([]byte("market: {network: live}")); err == nil || !strings.Contains(err.Error(), "choose public") {
		t.Errorf("an unknown network: got %v", err)
	}
}
