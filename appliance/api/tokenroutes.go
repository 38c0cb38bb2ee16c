package api

import "time"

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
