package market_test

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"slices"
	"strings"
	"testing"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/atdata"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
)

// These vectors were made by the signing code of the market's TypeScript implementation.
const (
	requester    = "did:plc:aaaaaaaaaaaaaaaaaaaaaaaa"
	bidder       = "did:plc:bbbbbbbbbbbbbbbbbbbbbbbb"
	requesterKey = "did:key:zQ3shgVXZLaMzm5S5x7XzGUG6YFHFLtoEMiv9ao2Bqa7hGyg2"
	bidderKey    = "did:key:zQ3shScWratmosu8R95gHDdPPypPdxht5hkJ16K2Pv7NWWW4m"
	p256Key      = "did:key:zDnaeWRnxcDzEYRYfNJiFvmoavvHjubE8M6vSfrn8TUsgmcCe"
	createdAt    = "2026-01-01T00:00:00.000Z"
	binding      = "bafyreiah6zbyy6x3nb5ofbrmk36cbi6re563xcp3lkkffjl7ufkzdadwr4"
)

var (
	vm      = atproto.Ref{URI: atproto.NewURI(requester, market.VMNSID, "3mq4ger7kwk23"), CID: "bafyreifo2iybqm6gfrn56kjlztnnuczcqulqknu2u7gix7ycbecksrmek4"}
	rfp     = atproto.Ref{URI: atproto.NewURI(requester, market.RFPNSID, "3mq4ger7lvs23"), CID: "bafyreihkj7owfsydrpedv56q2452kgalabqrlzl4dn3wkuqsg7pz3yv754"}
	free    = atproto.Ref{URI: atproto.NewURI(bidder, market.FreeNSID, "bid-d5fc9c23d5bedf64ccbb-payload"), CID: "bafyreidpyriwswt7rwus57knm5muvampndfjk7pjweeiamnl4vzrlbv7au"}
	bid     = atproto.Ref{URI: atproto.NewURI(bidder, market.BidNSID, "bid-d5fc9c23d5bedf64ccbb"), CID: "bafyreicxphmwpxraidedgd7tmoxs4tn2ooadoawlckouoiyk7cuhb2pvni"}
	accept  = atproto.Ref{URI: atproto.NewURI(requester, market.AcceptNSID, "3mq4gf7k5qd23"), CID: "bafyreigl6nsyxxs4ds2xivewm7sajq4dao4sggzwwprqturlk36fizxvja"}
	receipt = atproto.Ref{URI: atproto.NewURI(bidder, market.ReceiptNSID, "receipt-ee8d9860b906bcdcdd76cacbf4113ae4"), CID: "bafyreigyvm7xfyoubufomgupdz36zabzviqpvf7chslwmlomlu3uvdgboq"}
)

type vector struct {
	ref                         atproto.Ref
	fields                      any
	key, attestation, signature string
}

var vectors = map[string]vector{
	"rfp": {rfp, market.RFP{Domain: "compute", Payload: vm, CreatedAt: createdAt}, requesterKey,
		"bafyreihuq4ymgdt5pqlzkrpqyo5madexyxkmiorqqvkebih4kk3pvhb32y", "BBjjRb+SajqFdgFcwv5EPj18GzEmjl06lDGNxoQdHDI1qgXuezfQvA6io6xiehMs3g8ECjvvYj3atgjpjrFtNQ"},
	"free": {free, market.Price{Reason: "free", CreatedAt: createdAt}, bidderKey,
		"bafyreid2snykewl6fia3wi6dynvtupzzwzqgdsgfz3oe7rkr3esjau2ki4", "l1nrtP/b5upUEVim4CmuVFBzTFGZa2Wd9rRbErBy2Z47cqaGHTBYCmMoI1U1qbpSz6BOS1Euc4O9MOzcLfanug"},
	"bid": {bid, market.Bid{RFP: rfp, Payload: free, CreatedAt: createdAt}, bidderKey,
		"bafyreiaaaapi4hwguq5pmzcv75ixl7dk74kxuqti6zepseg3mk2ukwi6ea", "hP/FyRUy0TFAOxbkdtufDEPJTeEfdOQ+3SOpSl+vs25gPSeHRqr6r7AxIXTQlsBY2Atflp+1g9bBTZ7jCwL2MA"},
	"accept": {accept, market.Accept{RFP: rfp, Bid: bid, CreatedAt: createdAt}, requesterKey,
		"bafyreif4wjpf3hyvwbla2z37ylpbn2pey4b5b4pcr4wn44oanubegfy6sq", "tIpKjJExoyJzNwQIsgxDk+y7NFV4nkVuH7nJ4rQ300lVpQ9uwcxOwEZ1q+w9WirSBOmWST9esAzwFLQrFus/3Q"},
	"receipt": {receipt, market.Receipt{RFP: rfp, Bid: bid, Accept: accept, Payload: vm, CreatedAt: createdAt}, bidderKey,
		"bafyreieaar4v6d6ewym4u4ttsnf3nudi4mrv7hwbqaluz65v7qkptdxtii", "WN+iSyOahX1UMGZ+y8upYo5XB4jb4ZtVgg3uCoARxWQ5vzOoqjUUu9Bxa6GBfV6UXIDSEiIR0PqM5zEmzpKRKw"},
	"free by P-256": {atproto.Ref{URI: free.URI}, market.Price{Reason: "free", CreatedAt: createdAt}, p256Key,
		"bafyreiay5tbk6olgjvxjv5ce6fvks7r6erxrody2olkndk5eqrrurm7s5q", "Ncnnex9Ax0Llf9pQvJ/mb/SajzCeIgz5cxnznbQZhVJrExV8UKb0BJa003Iu7XoP/v0Fac/vONYtPcauPTTCsQ"},
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// build returns the signed record, and its signature's entry.
func (v vector) build() (record atproto.Value, entry map[string]any) {
	record = must(atproto.NewValue(v.ref.URI.Collection(), v.fields))
	if v.ref == receipt {
		record["cid"] = binding
	}
	entry = map[string]any{
		"$type": "network.attested.signature", "key": v.key, "cid": v.attestation,
		"signature": atdata.Bytes(must(base64.RawStdEncoding.DecodeString(v.signature))),
	}
	if v.key == requesterKey {
		entry["issuer"] = requester
	}
	record["signatures"] = []any{entry}
	return record, entry
}

func TestUnsignedVector(t *testing.T) {
	fields := market.VM{Role: "vm1", CPUs: new(int64(2)), Mem: "4G", Disk: "50G", UserData: "#cloud-config\n", CreatedAt: createdAt}
	if got := must(must(atproto.NewValue(market.VMNSID, fields)).CID()).String(); got != vm.CID {
		t.Errorf("got %s, want %s", got, vm.CID)
	}
	fields.Mem = "5G"
	if must(must(atproto.NewValue(market.VMNSID, fields)).CID()).String() == vm.CID {
		t.Error("a changed VM has the same CID")
	}
}

func TestSignedVectors(t *testing.T) {
	for name, v := range vectors {
		t.Run(name, func(t *testing.T) {
			record, entry := v.build()
			if got := must(atproto.Attestation(record, entry, v.ref.URI.Repo())).String(); got != v.attestation {
				t.Errorf("attestation: got %s, want %s", got, v.attestation)
			}
			if got := must(record.CID()).String(); v.ref.CID != "" && got != v.ref.CID {
				t.Errorf("CID: got %s, want %s", got, v.ref.CID)
			}
			unpadded := string(must(json.Marshal(record)))
			for _, text := range []string{unpadded, strings.Replace(unpadded, v.signature, v.signature+"==", 1)} {
				var read atproto.Value
				if err := json.Unmarshal([]byte(text), &read); err != nil {
					t.Fatal(err)
				}
				if keys, err := atproto.Signers(read, v.ref.URI.Repo()); !slices.Equal(keys, []string{v.key}) {
					t.Errorf("got the signers %v, %v; want %s", keys, err, v.key)
				}
			}
		})
	}
}

func TestChangedVectorsFail(t *testing.T) {
	orders := map[bool]string{
		false: "fffffffffffffffffffffffffffffffebaaedce6af48a03bbfd25e8cd0364141",
		true:  "ffffffff00000000ffffffffffffffffbce6faada7179e84f3b9cac2fc632551",
	}
	changes := map[string]func(record atproto.Value, entry map[string]any, repo *string){
		"a changed field": func(r atproto.Value, _ map[string]any, _ *string) { r["createdAt"] = "2026-01-01T00:00:00Z" },
		"a new field":     func(r atproto.Value, _ map[string]any, _ *string) { r["extra"] = nil },
		"a lost field":    func(r atproto.Value, _ map[string]any, _ *string) { delete(r, "createdAt") },
		"no type":         func(r atproto.Value, _ map[string]any, _ *string) { delete(r, "$type") },
		"no signatures":   func(r atproto.Value, _ map[string]any, _ *string) { delete(r, "signatures") },
		"another repo":    func(_ atproto.Value, _ map[string]any, repo *string) { *repo = "did:plc:cccccccccccccccccccccccc" },
		"another issuer":  func(_ atproto.Value, e map[string]any, _ *string) { e["issuer"] = "did:web:example.org" },
		"a remote proof":  func(_ atproto.Value, e map[string]any, _ *string) { e["uri"] = string(vm.URI) },
		"a flipped bit":   func(_ atproto.Value, e map[string]any, _ *string) { e["signature"].(atdata.Bytes)[7] ^= 1 },
		"a short one": func(_ atproto.Value, e map[string]any, _ *string) {
			e["signature"] = e["signature"].(atdata.Bytes)[:63]
		},
		"a high S": func(_ atproto.Value, e map[string]any, _ *string) {
			order, _ := new(big.Int).SetString(orders[e["key"] == p256Key], 16)
			s := e["signature"].(atdata.Bytes)[32:]
			order.Sub(order, new(big.Int).SetBytes(s)).FillBytes(s)
		},
		"a changed field with its new CID": func(r atproto.Value, e map[string]any, repo *string) {
			r["createdAt"] = "2027-01-01T00:00:00.000Z"
			e["cid"] = must(atproto.Attestation(r, e, *repo)).String()
		},
	}
	for name, v := range vectors {
		for what, change := range changes {
			record, entry := v.build()
			repo := v.ref.URI.Repo()
			change(record, entry, &repo)
			if _, err := atproto.Signers(record, repo); !errors.Is(err, atproto.ErrInvalid) {
				t.Errorf("%s with %s: got %v, want it refused", name, what, err)
			}
		}
	}
}

func TestHashedBytes(t *testing.T) {
	record := must(atproto.NewValue(market.FreeNSID, vectors["free"].fields))
	record["$sig"] = map[string]any{"$type": "network.attested.signature", "key": bidderKey, "repository": bidder}
	const want = "a56424736967a3636b657978396469643a6b65793a7a513373685363577261746d6f7375385239356748446450507970506478687435686b4a31364b32507637" +
		"4e575757346d652474797065781a6e6574776f726b2e61747465737465642e7369676e61747572656a7265706f7369746f727978206469643a706c633a626262" +
		"62626262626262626262626262626262626262626264636f737400652474797065782b636f6d2e7075626c6963646f6d61696e72656c61792e74656d702e6d61" +
		"726b65742e626964732e6672656566726561736f6e6466726565696372656174656441747818323032362d30312d30315430303a30303a30302e3030305a"
	if got := hex.EncodeToString(must(atdata.MarshalCBOR(record))); got != want {
		t.Errorf("got %s", got)
	}
}

func TestOwnSignaturesAttestAsTheVectors(t *testing.T) {
	secret := func(b byte) []byte { return slices.Repeat([]byte{b}, 32) }
	keys := map[string]atcrypto.PrivateKey{
		requesterKey: must(atcrypto.ParsePrivateBytesK256(secret(1))), bidderKey: must(atcrypto.ParsePrivateBytesK256(secret(2))),
		p256Key: must(atcrypto.ParsePrivateBytesP256(secret(3))),
	}
	for name, v := range vectors {
		record, entry := v.build()
		delete(record, "signatures")
		issuer, _ := entry["issuer"].(string)
		if err := atproto.Sign(record, keys[v.key], v.ref.URI.Repo(), issuer); err != nil {
			t.Fatal(err)
		}
		signers, err := atproto.Signers(record, v.ref.URI.Repo())
		if got := record["signatures"].([]any)[0].(map[string]any)["cid"]; got != v.attestation || !slices.Equal(signers, []string{v.key}) {
			t.Errorf("%s: got %s by %v, %v", name, got, signers, err)
		}
	}
}

func TestReceiptBinding(t *testing.T) {
	value, _ := vectors["accept"].build()
	accepted := atproto.Record{URI: accept.URI, CID: accept.CID, Value: value}
	good, _ := vectors["receipt"].build()
	if err := market.CheckReceipt(good, accepted); err != nil {
		t.Fatal(err)
	}
	for field, changed := range map[string]any{"cid": vm.CID, "createdAt": "2027-01-01T00:00:00Z", "payload": nil, "bid": good["rfp"]} {
		bad := maps.Clone(good)
		bad[field] = changed
		if market.CheckReceipt(bad, accepted) == nil {
			t.Errorf("a receipt with another %s passed", field)
		}
	}
	value["submitEvent"] = "https://example.org"
	if market.CheckReceipt(good, accepted) == nil {
		t.Error("the receipt passed for a changed accept")
	}
}

func TestDerivedKeys(t *testing.T) {
	keys := func(did string, rfp, accept atproto.Ref, receipt atproto.URI) []string {
		all := []string{market.BidURI(did, rfp).Key(), market.ReceiptURI(did, accept).Key(), atproto.KeyBindingURI(did, bidderKey).Key()}
		for _, nsid := range []string{market.OnNetworkNSID, market.HostKeysNSID, market.TerminatedNSID, market.DeleteNSID} {
			payload, event := market.EventKeys(nsid, receipt)
			all = append(all, payload, event)
		}
		return all
	}
	want := []string{
		bid.URI.Key(), receipt.URI.Key(), "Fyg2uBaaZMBXih7wfpoPy1nWof7q8pR1",
		"onnetwork-payload-90ff6641d8c11aada8a935c928ca7010", "onnetwork-event-b4ad0ec9bb6c79313650f6a307cfdd79",
		"hostkeys-payload-81471b0616a9b8bac35dfbe38e2f0735", "hostkeys-event-cd9643c5d559a88365c3a107ebc9c494",
		"termination-payload-9855d0da551dd065b51f293049a52586", "termination-event-fb0a0cd124348fd4d7780513afc9717e",
		"tbzpx55am3fd6", "omrp473ibyrsw",
	}
	if got := keys(bidder, rfp, accept, receipt.URI); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	for _, key := range keys(requester, bid, rfp, bid.URI) {
		if slices.Contains(want, key) {
			t.Errorf("other records give the key %s too", key)
		}
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{"512": 512, "4G": 4096, " 4 gib ": 4096, "32000M": 32000, "1T": 1 << 20, "1025KB": 2, "7B": 7} {
		if got, err := market.ParseSize(text); got != want || err != nil {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "G", "1.5G", "-1", "4P", "4GG", "9999999999999T"} {
		if got, err := market.ParseSize(text); err == nil {
			t.Errorf("%q: got %d", text, got)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("4GiB")
	f.Add("999999999999T")
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := market.ParseSize(text); size < 0 {
			t.Errorf("%q overflows", text)
		} else if again, errAgain := market.ParseSize(fmt.Sprint(size, "M")); err == nil && errAgain == nil && again != size {
			t.Errorf("%q is %d MiB, which reads as %d", text, size, again)
		}
	})
}

func FuzzSigners(f *testing.F) {
	for _, v := range vectors {
		record, _ := v.build()
		f.Add(must(json.Marshal(record)))
	}
	f.Add([]byte(`{"signatures":[null,1,{"$type":"x","key":{}}],"$type":"y"}`))
	f.Add([]byte(strings.Repeat(`{"a":`, 100) + "1" + strings.Repeat("}", 100)))
	f.Fuzz(func(t *testing.T, text []byte) {
		var record atproto.Value
		if json.Unmarshal(text, &record) != nil {
			return
		}
		if keys, err := atproto.Signers(record, "did:plc:cccccccccccccccccccccccc"); err == nil {
			t.Errorf("%v signed for a repo that no seed is in", keys)
		}
	})
}
