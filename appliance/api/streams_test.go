package api

import (
	"slices"
	"testing"
)

func TestRelaysAreFollowedOnlyWithoutStreamsAndBlueskysNever(t *testing.T) {
	access := MarketAccess{Relays: []string{
		"https://bsky.network", "https://Relay1.us-east.bsky.network.:443/", "https://morel.us-east.host.bsky.network", "http://localhost:2583/", "https://notbsky.network",
	}}
	want := []string{"wss://morel.us-east.host.bsky.network" + FirehosePath, "ws://localhost:2583" + FirehosePath, "wss://notbsky.network" + FirehosePath}
	if got := access.FollowedStreams(); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
	access.Streams = []string{"wss://jetstream.us-east.bsky.network" + JetstreamPath}
	if got := access.FollowedStreams(); !slices.Equal(got, access.Streams) || CheckStream(got[0]) != nil {
		t.Errorf("got %v", got)
	}
	for _, bad := range []string{
		"", "https://a.example" + FirehosePath, "wss://a.example", "wss://a.example/subscribe", "wss://u:p@a.example" + FirehosePath,
		"wss://a.example" + JetstreamPath + "?cursor=1", "wss://bsky.network" + FirehosePath, "wss://" + FirehosePath,
	} {
		if CheckStream(bad) == nil {
			t.Errorf("%q is taken", bad)
		}
	}
}
