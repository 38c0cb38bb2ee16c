package api

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"
)

// TokenRequest asks for a token that manages only the clusters that it creates.
//
// +kubebuilder:object:generate=false
type TokenRequest struct {
	// Name is a label for lists.
	Name string `json:"name,omitempty"`
	// TTLSeconds is from a minute to a year. Zero means 30 days.
	TTLSeconds int64 `json:"ttlSeconds,omitempty"`
	// MaxClusters is how many clusters it may have at a time. Zero means 2.
	MaxClusters int64 `json:"maxClusters,omitempty"`
	// LocalNodes is how many local nodes each of its clusters may have. With any, its holder can become root on the host.
	LocalNodes int32 `json:"localNodes,omitempty"`
	// Direct asks for a token of the control API, even if there is a gateway. So does LocalNodes.
	Direct bool `json:"direct,omitempty"`
}

// Terms returns the token's lifetime and its number of clusters, or what is wrong with the request.
func (r TokenRequest) Terms() (lifetime time.Duration, clusters int64, err error) {
	const day = 24 * 60 * 60
	ttl, clusters := cmp.Or(r.TTLSeconds, 30*day), cmp.Or(r.MaxClusters, 2)
	switch {
	case len(r.Name) > 64 || strings.ContainsFunc(r.Name, func(r rune) bool { return !unicode.IsPrint(r) }):
		err = errors.New("a token's name is up to 64 bytes of printable text")
	case ttl < 60 || ttl > 366*day:
		err = errors.New("a token lasts from a minute to a year")
	case clusters < 1 || clusters > 1000:
		err = errors.New("a token may have from 1 to 1000 clusters")
	case r.LocalNodes < 0 || r.LocalNodes > MaxLocalNodes:
		err = fmt.Errorf("a token may have from 0 to %d local nodes in each cluster", MaxLocalNodes)
	}
	return time.Duration(ttl) * time.Second, clusters, err
}

// Token describes a token.
//
// +kubebuilder:object:generate=false
type Token struct {
	ID          string    `json:"id"`
	Name        string    `json:"name,omitempty"`
	MaxClusters int64     `json:"maxClusters,omitempty"`
	CreatedAt   time.Time `json:"createdAt"`
	ExpiresAt   time.Time `json:"expiresAt"`
	LocalNodes  int32     `json:"localNodes,omitempty"`
	// Direct is true of a token of the control API, and false of a gateway's.
	Direct bool `json:"direct,omitempty"`
	// Token is the value for BERTH_TOKEN. Berth returns it once and keeps only its hash.
	Token string `json:"token,omitempty"`
}

// TokenList is the tokens that have neither expired nor been revoked, oldest first.
//
// +kubebuilder:object:generate=false
type TokenList struct {
	Items []Token `json:"items"`
}

// ConsoleLink signs one browser in to the operator's console.
//
// +kubebuilder:object:generate=false
type ConsoleLink struct {
	URL       string    `json:"url"`
	ExpiresAt time.Time `json:"expiresAt"`
}
