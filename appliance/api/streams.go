package api

import (
	"errors"
	"net/url"
	"strings"
)

// The paths that a stream's URL ends in.
const (
	FirehosePath  = "/xrpc/com.atproto.sync.subscribeRepos"
	JetstreamPath = "/xrpc/network.bsky.jetstream.subscribeEvents"
)

// CheckStream returns an error unless an address can be one of a market's streams.
func CheckStream(address string) error {
	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "wss" && u.Scheme != "ws" || u.Hostname() == "" || u.User != nil || strings.ContainsAny(address, "?#") ||
		!strings.HasSuffix(u.Path, FirehosePath) && !strings.HasSuffix(u.Path, JetstreamPath):
		return errors.New("expected wss://HOST" + JetstreamPath + " or wss://HOST" + FirehosePath + ", with no user or query")
	case isBlueskysFirehose(u):
		return errors.New("that is the whole of Bluesky's network, tens of gigabytes a day: name wss://jetstream.us-east.bsky.network" + JetstreamPath)
	}
	return nil
}

// isBlueskysFirehose is false for Bluesky's PDSes, which are below host.bsky.network.
func isBlueskysFirehose(u *url.URL) bool {
	host := "." + strings.TrimSuffix(strings.ToLower(u.Hostname()), ".")
	return strings.HasSuffix(u.Path, FirehosePath) && strings.HasSuffix(host, ".bsky.network") && !strings.HasSuffix(host, ".host.bsky.network")
}

// FollowedStreams returns Streams or, if there are none, the firehose of each relay that is not Bluesky's.
func (a MarketAccess) FollowedStreams() (streams []string) {
	if len(a.Streams) > 0 {
		return a.Streams
	}
	for _, relay := range a.Relays {
		if address := "ws" + strings.TrimPrefix(strings.TrimSuffix(relay, "/"), "http") + FirehosePath; CheckStream(address) == nil {
			streams = append(streams, address)
		}
	}
	return streams
}
