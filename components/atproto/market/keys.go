package market

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/berth/berth/components/atproto"
)

// Self is the key of an account's offering, heartbeat and relays.
const Self = "self"

// SubjectTemplate is how a bid's configuration describes a workload's subject.
const SubjectTemplate = "actx:{actx}:plc:{did-plc-key}:role:{role}"

func hexN(n int, text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])[:n]
}

func short(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	key := sum[:13]
	for i, b := range key {
		key[i] = "234567abcdefghijklmnopqrstuvwxyz"[b%32]
	}
	return string(key)
}

// BidURI returns where a bidder's one bid on an RFP is.
func BidURI(bidder string, rfp atproto.Ref) atproto.URI {
	return atproto.NewURI(bidder, BidNSID, "bid-"+hexN(20, bidder+"\x00"+string(rfp.URI)+"#"+rfp.CID))
}

// AcceptKey returns the key of the accept by which a requester's contract takes a bid.
func AcceptKey(contract string, rfp, bid atproto.Ref) string {
	return short("accept", rfp.URI.Repo(), contract, string(rfp.URI), rfp.CID, string(bid.URI), bid.CID)
}

// ReceiptURI returns where a bidder's one receipt for an accept is.
func ReceiptURI(bidder string, accept atproto.Ref) atproto.URI {
	return atproto.NewURI(bidder, ReceiptNSID, "receipt-"+hexN(32, string(accept.URI)+"\n"+accept.CID))
}

// EventKeys returns the keys of a contract's payload in one of the four vm.* collections, and of its event.
func EventKeys(nsid string, receipt atproto.URI) (payload, event string) {
	if nsid == DeleteNSID {
		return short("delete", string(receipt)), short("event", string(receipt))
	}
	name := nsid[strings.LastIndex(nsid, ".")+1:]
	seed, stem := name+":"+string(receipt), strings.ToLower(name)
	if nsid == TerminatedNSID {
		stem = "termination"
	}
	return stem + "-payload-" + hexN(32, seed), stem + "-event-" + hexN(32, "event:"+seed)
}

// Tail returns a DID after its last colon.
func Tail(did string) string { return did[strings.LastIndex(did, ":")+1:] }

// Subject returns the subject of a guest's workload tokens.
func Subject(bidder, requester, role string) string {
	return "actx:" + Tail(bidder) + ":plc:" + Tail(requester) + ":role:" + role
}

var sizePattern = regexp.MustCompile(`^\s*([0-9]{1,12})\s*([kmgt]?)i?b?\s*$`)

// ParseSize returns a size in MiB, rounded up. Units are binary, and a bare number is MiB.
func ParseSize(text string) (int64, error) {
	parts := sizePattern.FindStringSubmatch(strings.ToLower(text))
	if parts == nil {
		return 0, fmt.Errorf("%.40q is not a size: write a whole number and a unit, like 512M or 4G", text)
	}
	number, _ := strconv.ParseInt(parts[1], 10, 64) // twelve digits fit, also as TiB
	switch parts[2] {
	case "k":
		return (number + 1023) >> 10, nil
	case "g":
		return number << 10, nil
	case "t":
		return number << 20, nil
	}
	return number, nil
}
