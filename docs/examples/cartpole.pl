#!/usr/bin/env perl
# A simulator that is not Python. It balances a pole on a cart through `tfdist serve`, until it has learned to.
#
#   TFDIST_SERVE_KEY=... perl cartpole.pl http://127.0.0.1:8000
use strict;
use warnings;
use HTTP::Tiny;
use JSON::PP;
use List::Util qw(sum);
use Socket qw(IPPROTO_TCP TCP_NODELAY);

my $server = shift;
my $http = HTTP::Tiny->new(default_headers => {Authorization => "Bearer $ENV{TFDIST_SERVE_KEY}"}, timeout => 600);

sub post {
    my ($path, %body) = @_;
    my $reply = $http->post("$server$path", {content => encode_json(\%body)});
    die "$path: $reply->{content}\n" unless $reply->{success};
    setsockopt($http->{handle}{fh}, IPPROTO_TCP, TCP_NODELAY, 1);    # or each later body waits 40 ms for its headers
    return decode_json($reply->{content});
}

# The equations of Barto, Sutton and Anderson (1983), for 0.02 s.
sub moved {
    my ($force, $x, $speed, $angle, $spin) = @_;
    my $push = ($force + 0.05 * $spin**2 * sin $angle) / 1.1;
    my $turning = (9.8 * sin($angle) - $push * cos $angle) / (0.5 * (4 / 3 - 0.1 * cos($angle)**2 / 1.1));
    my $speeding = $push - 0.05 * $turning * cos($angle) / 1.1;
    return ($x + 0.02 * $speed, $speed + 0.02 * $speeding, $angle + 0.02 * $spin, $spin + 0.02 * $turning);
}

my @lengths;
until (@lengths >= 10 && sum(@lengths[-10 .. -1]) >= 4750) {
    my @state = map { rand(0.1) - 0.05 } 1 .. 4;
    my ($length, $has_fallen) = (0, 0);
    until ($has_fallen || $length == 500) {
        my $decision = post("/act", observation => [@state], stream => "cart");
        @state = moved($decision->{action} ? 10 : -10, @state);
        post("/reward", id => $decision->{id}, reward => 1);
        $has_fallen = abs($state[0]) > 2.4 || abs($state[2]) > 0.2094;
        $length++;
    }
    post("/end_episode", stream => "cart", observation => [@state], truncated => $has_fallen ? \0 : \1);
    push @lengths, $length;
}
print "Solved after ", sum(@lengths), " steps.\n";
