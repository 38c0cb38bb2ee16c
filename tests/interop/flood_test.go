//go:build linux

// Package interop trades between accounts on Bluesky's own PDS, with its rate limits on.
package interop

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/atproto/stream/streamtest"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

func TestMain(m *testing.M) { rig.Main(m) }

const bidderOrigin = "https://bidder.apps.internal:8443"

// A floodedBidder is a daemon whose bidder shares a PDS with those who flood it.
type floodedBidder struct {
	*rig.Host
	pds     *peer.Peer
	account peer.Account
	ca      *pki.Pair
}

// A caller speaks the protocol by hand, from another address than the bidder's.
type caller struct {
	*market.Party
	t      testing.TB
	bidder string
	vm     atproto.Ref
}

type route func(*http.Request) (*http.Response, error)

func (r route) RoundTrip(request *http.Request) (*http.Response, error) { return r(request) }

func (f floodedBidder) caller(account peer.Account, address string) caller {
	t, ctx := f.T, atproto.Essential(f.T.Context())
	toBidder := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: f.ca.Pool()}, DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return f.Dial(ctx, network, "127.0.0.1:8443")
	}}
	network, err := atproto.NewNetwork(atproto.Access{})
	rig.Check(t, err)
	network.HTTP.Transport = route(func(r *http.Request) (*http.Response, error) {
		if r.URL.Scheme == "https" {
			return toBidder.RoundTrip(r)
		}
		return f.pds.Transport(address).RoundTrip(r)
	})
	session, err := network.Login(ctx, atproto.Account{Handle: account.Handle, PDS: peer.PDS, Password: account.Password})
	rig.Check(t, err)
	key, err := atcrypto.GeneratePrivateKeyK256()
	rig.Check(t, err)
	party, err := market.Join(ctx, session, key, "market_requester", "")
	rig.Check(t, err)
	vm, err := party.Publish(ctx, market.VMNSID, "vm", market.VM{Role: "flood", UserData: "#cloud-config\n", CPUs: new(int64(1)), Mem: "256M", Disk: "1G"})
	rig.Check(t, err)
	return caller{Party: party, t: t, bidder: f.account.DID, vm: vm.Ref()}
}

func (c caller) publish(nsid, key string, fields any) atproto.Ref {
	record, err := c.PublishSigned(c.t.Context(), nsid, key, fields)
	rig.Check(c.t, err)
	return record.Ref()
}

func (c caller) request(key string) atproto.Ref {
	return c.publish(market.RFPNSID, key, market.RFP{Payload: c.vm, CreatedAt: atproto.Now()})
}

// submit repeats a call that the bidder refuses for its rate.
func (c caller) submit(rfp atproto.Ref) (declined *market.Declined, err error) {
	for {
		var answer market.RFPOutput
		err := c.Call(c.t.Context(), bidderOrigin, c.bidder+market.Fragment, market.SubmitRFP, market.RFPInput(rfp), &answer)
		if atproto.Status(err) != http.StatusTooManyRequests {
			return answer.Declined, err
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// await returns one of the bidder's records, once it is there and fits.
func (f floodedBidder) await(collection, key string, fits func(atproto.Record) bool) (record atproto.Record) {
	f.T.Helper()
	rig.Eventually(f.T, func() error {
		query := map[string]any{"repo": f.account.DID, "collection": collection, "rkey": key}
		err := f.account.API.Get(f.T.Context(), "com.atproto.repo.getRecord", query, &record)
		if err == nil && fits != nil && !fits(record) {
			time.Sleep(time.Second)
			return fmt.Errorf("the record is still %v", record.Value)
		}
		return err
	})
	return record
}

// spendPoints uses up so many of the account's write points, as another program of its owner's might.
func (f floodedBidder) spendPoints(points int) {
	for creates := range slices.Chunk(make([]any, points/3), 200) {
		for i := range creates {
			creates[i] = map[string]any{"$type": "com.atproto.repo.applyWrites#create", "collection": "org.example.note", "value": map[string]any{}}
		}
		rig.Check(f.T, f.account.API.Post(f.T.Context(), "com.atproto.repo.applyWrites", map[string]any{"repo": f.account.DID, "writes": creates}, nil))
	}
}

// spendRequest makes a request from the bidder's address, and returns how many are left.
func (f floodedBidder) spendRequest() int {
	response, err := (&http.Client{Transport: f.pds.Transport("")}).Get(peer.PDS + "/xrpc/com.atproto.server.describeServer")
	rig.Check(f.T, err)
	defer response.Body.Close()
	left, err := strconv.Atoi(response.Header.Get("RateLimit-Remaining"))
	rig.Check(f.T, err)
	return left
}

// The test takes a minute, which it spends mostly in wait for the second heartbeat.
func TestAFloodOfRequestsCostsNoHeartbeatAndNoReceipt(t *testing.T) {
	h := rig.NewHost(t).WithBlankImage()
	f := floodedBidder{Host: h, pds: peer.Start(h)}
	var err error
	f.ca, err = pki.NewCA("test")
	rig.Check(t, err)
	leaf, err := f.ca.Issue(pki.Leaf{Hosts: []string{"*.apps.internal"}, NotAfter: time.Now().Add(24 * time.Hour)})
	rig.Check(t, err)
	f.account = f.pds.Account("seller")
	buyer, leafFile := f.pds.Account("buyer"), h.File(string(leaf.PEM()))

	// The second stream sends what Jetstream v1 would.
	garbled, garbledURL := streamtest.Start(t), "ws://127.0.0.1:6008"+streamtest.Jetstream
	garbled.AddRaw([]byte(`{"did": "did:web:a.example", "time_us": 1725911162329308, "kind": "commit"}`))
	server, listener := &http.Server{Handler: garbled, ReadHeaderTimeout: time.Minute}, h.Listen("127.0.0.1:6008")
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	configuration := func(comms string, streams ...string) string {
		return fmt.Sprintf(`market:
  plcUrl: %s
  streams: ["%s"]
  bidder: {%s, comms: %s, trust: [%q], sell: {allowEmulation: true}, endpoint: {url: %q, listen: "127.0.0.1:8443", certFile: %q, keyFile: %[7]q}}
`, peer.PLC, strings.Join(streams, `", "`), f.account.Settings(), comms, buyer.DID, bidderOrigin, leafFile)
	}
	h.Serve(configuration("both", "ws"+strings.TrimPrefix(peer.PDS, "http")+api.FirehosePath, garbledURL))
	h.AwaitMarket(rig.Market.Ready)

	trusted := f.caller(buyer, "192.0.2.2")
	wanted := trusted.request("wanted")
	bid := f.await(market.BidNSID, market.BidURI(f.account.DID, wanted).Key(), nil)

	// Bids on 290 requests would take 1,740 points, and fewer are left.
	f.spendPoints(3300)
	var declined *market.Declined
	for i := range 290 {
		declined, err = trusted.submit(trusted.request(fmt.Sprint("flood", i)))
		rig.Check(t, err)
	}
	if declined == nil || declined.Kind != market.DeclinedCapacity {
		t.Errorf("the last request's decline is %+v", declined)
	}
	h.AwaitMarket(func(m rig.Market) bool {
		return strings.Contains(m.Bidders[0].Status.Message, "5000 write points an hour")
	})
	rig.Contains(t, h.Berth("status"), "holds back bids")

	// Judging 400 requests from strangers would take 2,000 reads, and fewer are left.
	for left := f.spendRequest(); left > 1900; {
		left = f.spendRequest()
	}
	var strangers errgroup.Group
	for i := range 4 {
		stranger := f.caller(f.pds.Account(fmt.Sprint("stranger", i)), "192.0.2.3")
		rfp := stranger.request("flood")
		strangers.Go(func() (err error) {
			for n := 0; n < 100 && err == nil; n++ {
				_, err = stranger.submit(rfp)
			}
			return err
		})
	}
	rig.Check(t, strangers.Wait())
	if left := f.spendRequest(); left < 1800 {
		t.Errorf("strangers have left %d of 1,900 requests", left)
	}
	flooded := time.Now()

	accept := trusted.publish(market.AcceptNSID, "accept", market.Accept{RFP: wanted, Bid: bid.Ref(), CreatedAt: atproto.Now()})
	receipt := f.await(market.ReceiptNSID, market.ReceiptURI(f.account.DID, accept).Key(), nil)
	_, err = trusted.PublishEvent(t.Context(), receipt.Ref(), market.DeleteNSID, market.Payload{Reason: "released"})
	rig.Check(t, err)
	_, terminated := market.EventKeys(market.TerminatedNSID, receipt.URI)
	f.await(market.EventNSID, terminated, nil)
	f.await(market.HeartbeatNSID, market.Self, func(beat atproto.Record) bool {
		return atproto.ParseTime(fmt.Sprint(beat.Value["createdAt"])).After(flooded)
	})

	// A stream that cannot be read is an alert, and a bidder that has no other way to hear is not Ready.
	alert := "the stream " + garbledURL + " cannot be read: it sends frames that Berth does not understand"
	if status := h.Berth("status", "-o", "json"); strings.Count(status, alert) != 2 {
		t.Errorf("want an alert, and the same words in the bidder's line:\n%s", status)
	}
	h.AwaitMarket(rig.Market.Ready)
	h.Berth("config", "apply", h.File(configuration("firehose", garbledURL)))
	h.AwaitMarket(func(m rig.Market) bool {
		status := m.Bidders[0].Status
		return status.Phase == api.AppPending && strings.Contains(status.Message, "it hears nothing") && strings.Contains(status.Message, alert)
	})
}
