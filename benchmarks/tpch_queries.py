"""The 22 queries of the TPC-H benchmark, with its validation parameters, and its tables from `tpchgen-cli`.

TPC-H is a benchmark of the Transaction Processing Performance Council. These are not audited results.
"""

import os
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

TABLES = ("customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier")
_REVENUE = "l_extendedprice * (1 - l_discount)"


def generate(scale: float, names: Sequence[str] = TABLES) -> dict[str, pl.DataFrame]:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with TemporaryDirectory() as folder:
        command = ["tpchgen-cli", "parquet", f"--scale-factor={scale}", f"--tables={','.join(names)}"]
        subprocess.run([*command, f"--output-dir={folder}"], check=True, env={**os.environ, "PATH": path})
        return {name: pl.read_parquet(Path(folder, f"{name}.parquet").read_bytes()) for name in names}


def _within(column: str, first: str, end: str) -> str:
    return f"{column} >= DATE '{first}' AND {column} < DATE '{end}'"


def _container(brand: int, containers: str, least: int, size: int) -> str:
    listed = ", ".join(f"'{each}'" for each in containers.split(", "))
    return f"""(p_brand = 'Brand#{brand}' AND p_container IN ({listed}) AND l_quantity BETWEEN {least} AND {least + 10}
        AND p_size BETWEEN 1 AND {size})"""


_EUROPE = """partsupp JOIN supplier ON s_suppkey = ps_suppkey JOIN nation ON s_nationkey = n_nationkey
    JOIN region ON n_regionkey = r_regionkey"""
_GERMAN_STOCK = """partsupp JOIN supplier ON ps_suppkey = s_suppkey JOIN nation ON s_nationkey = n_nationkey
    WHERE n_name = 'GERMANY'"""
_COUNTRY = "SUBSTRING(c_phone, 1, 2)"
_CHOSEN_COUNTRY = f"{_COUNTRY} IN ('13', '31', '23', '29', '30', '18', '17')"

QUERIES = {
    1: f"""SELECT l_returnflag, l_linestatus, SUM(l_quantity) AS sum_qty, SUM(l_extendedprice) AS sum_base_price,
        SUM({_REVENUE}) AS sum_disc_price, SUM({_REVENUE} * (1 + l_tax)) AS sum_charge, AVG(l_quantity) AS avg_qty,
        AVG(l_extendedprice) AS avg_price, AVG(l_discount) AS avg_disc, COUNT(*) AS count_order
        FROM lineitem WHERE l_shipdate <= DATE '1998-09-02'
        GROUP BY l_returnflag, l_linestatus ORDER BY l_returnflag, l_linestatus""",
    2: f"""SELECT s_acctbal, s_name, n_name, p_partkey, p_mfgr, s_address, s_phone, s_comment
        FROM {_EUROPE} JOIN part ON p_partkey = ps_partkey
        WHERE p_size = 15 AND p_type LIKE '%BRASS' AND r_name = 'EUROPE' AND ps_supplycost = (
            SELECT MIN(ps_supplycost) FROM {_EUROPE} WHERE p_partkey = ps_partkey AND r_name = 'EUROPE')
        ORDER BY s_acctbal DESC, n_name, s_name, p_partkey LIMIT 100""",
    3: f"""SELECT l_orderkey, SUM({_REVENUE}) AS revenue, o_orderdate, o_shippriority
        FROM customer JOIN orders ON c_custkey = o_custkey JOIN lineitem ON l_orderkey = o_orderkey
        WHERE c_mktsegment = 'BUILDING' AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
        GROUP BY l_orderkey, o_orderdate, o_shippriority ORDER BY revenue DESC, o_orderdate LIMIT 10""",
    4: f"""SELECT o_orderpriority, COUNT(*) AS order_count FROM orders
        WHERE {_within("o_orderdate", "1993-07-01", "1993-10-01")}
        AND EXISTS (SELECT * FROM lineitem WHERE l_orderkey = o_orderkey AND l_commitdate < l_receiptdate)
        GROUP BY o_orderpriority ORDER BY o_orderpriority""",
    5: f"""SELECT n_name, SUM({_REVENUE}) AS revenue
        FROM customer JOIN orders ON c_custkey = o_custkey JOIN lineitem ON l_orderkey = o_orderkey
        JOIN supplier ON l_suppkey = s_suppkey AND c_nationkey = s_nationkey
        JOIN nation ON s_nationkey = n_nationkey JOIN region ON n_regionkey = r_regionkey
        WHERE r_name = 'ASIA' AND {_within("o_orderdate", "1994-01-01", "1995-01-01")}
        GROUP BY n_name ORDER BY revenue DESC""",
    6: f"""SELECT SUM(l_extendedprice * l_discount) AS revenue FROM lineitem
        WHERE {_within("l_shipdate", "1994-01-01", "1995-01-01")}
        AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24""",
    7: f"""SELECT supp_nation, cust_nation, l_year, SUM(volume) AS revenue FROM (
            SELECT n1.n_name AS supp_nation, n2.n_name AS cust_nation, EXTRACT(YEAR FROM l_shipdate) AS l_year,
            {_REVENUE} AS volume
            FROM supplier JOIN lineitem ON s_suppkey = l_suppkey JOIN orders ON o_orderkey = l_orderkey
            JOIN customer ON c_custkey = o_custkey JOIN nation n1 ON s_nationkey = n1.n_nationkey
            JOIN nation n2 ON c_nationkey = n2.n_nationkey
            WHERE (n1.n_name = 'FRANCE' AND n2.n_name = 'GERMANY' OR n1.n_name = 'GERMANY' AND n2.n_name = 'FRANCE')
            AND l_shipdate BETWEEN DATE '1995-01-01' AND DATE '1996-12-31') AS shipping
        GROUP BY supp_nation, cust_nation, l_year ORDER BY supp_nation, cust_nation, l_year""",
    8: f"""SELECT o_year, SUM(CASE WHEN nation = 'BRAZIL' THEN volume ELSE 0 END) / SUM(volume) AS mkt_share FROM (
            SELECT EXTRACT(YEAR FROM o_orderdate) AS o_year, {_REVENUE} AS volume, n2.n_name AS nation
            FROM part JOIN lineitem ON p_partkey = l_partkey JOIN supplier ON s_suppkey = l_suppkey
            JOIN orders ON l_orderkey = o_orderkey JOIN customer ON o_custkey = c_custkey
            JOIN nation n1 ON c_nationkey = n1.n_nationkey JOIN region ON n1.n_regionkey = r_regionkey
            JOIN nation n2 ON s_nationkey = n2.n_nationkey
            WHERE r_name = 'AMERICA' AND o_orderdate BETWEEN DATE '1995-01-01' AND DATE '1996-12-31'
            AND p_type = 'ECONOMY ANODIZED STEEL') AS all_nations
        GROUP BY o_year ORDER BY o_year""",
    9: f"""SELECT nation, o_year, SUM(amount) AS sum_profit FROM (
            SELECT n_name AS nation, EXTRACT(YEAR FROM o_orderdate) AS o_year,
            {_REVENUE} - ps_supplycost * l_quantity AS amount
            FROM part JOIN lineitem ON p_partkey = l_partkey JOIN supplier ON s_suppkey = l_suppkey
            JOIN partsupp ON ps_suppkey = l_suppkey AND ps_partkey = l_partkey JOIN orders ON o_orderkey = l_orderkey
            JOIN nation ON s_nationkey = n_nationkey WHERE p_name LIKE '%green%') AS profit
        GROUP BY nation, o_year ORDER BY nation, o_year DESC""",
    10: f"""SELECT c_custkey, c_name, SUM({_REVENUE}) AS revenue, c_acctbal, n_name, c_address, c_phone, c_comment
        FROM customer JOIN orders ON c_custkey = o_custkey JOIN lineitem ON l_orderkey = o_orderkey
        JOIN nation ON c_nationkey = n_nationkey
        WHERE {_within("o_orderdate", "1993-10-01", "1994-01-01")} AND l_returnflag = 'R'
        GROUP BY c_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment ORDER BY revenue DESC LIMIT 20""",
    11: f"""SELECT ps_partkey, SUM(ps_supplycost * ps_availqty) AS value FROM {_GERMAN_STOCK} GROUP BY ps_partkey
        HAVING SUM(ps_supplycost * ps_availqty) > (
            SELECT SUM(ps_supplycost * ps_availqty) * 0.0001 FROM {_GERMAN_STOCK})
        ORDER BY value DESC, ps_partkey""",
    12: f"""SELECT l_shipmode,
        SUM(CASE WHEN o_orderpriority = '1-URGENT' OR o_orderpriority = '2-HIGH' THEN 1 ELSE 0 END) AS high_line_count,
        SUM(CASE WHEN o_orderpriority <> '1-URGENT' AND o_orderpriority <> '2-HIGH' THEN 1 ELSE 0 END) AS low_line_count
        FROM orders JOIN lineitem ON o_orderkey = l_orderkey
        WHERE l_shipmode IN ('MAIL', 'SHIP') AND l_commitdate < l_receiptdate AND l_shipdate < l_commitdate
        AND {_within("l_receiptdate", "1994-01-01", "1995-01-01")} GROUP BY l_shipmode ORDER BY l_shipmode""",
    13: """SELECT c_count, COUNT(*) AS custdist FROM (
            SELECT c_custkey, COUNT(o_orderkey) AS c_count FROM customer
            LEFT JOIN (SELECT * FROM orders WHERE o_comment NOT LIKE '%special%requests%') AS plain
            ON c_custkey = o_custkey GROUP BY c_custkey) AS c_orders
        GROUP BY c_count ORDER BY custdist DESC, c_count DESC""",
    14: f"""SELECT 100.00 * SUM(CASE WHEN p_type LIKE 'PROMO%' THEN {_REVENUE} ELSE 0 END) / SUM({_REVENUE})
        AS promo_revenue FROM lineitem JOIN part ON l_partkey = p_partkey
        WHERE {_within("l_shipdate", "1995-09-01", "1995-10-01")}""",
    15: f"""WITH revenue AS (
            SELECT l_suppkey AS supplier_no, SUM({_REVENUE}) AS total_revenue FROM lineitem
            WHERE {_within("l_shipdate", "1996-01-01", "1996-04-01")} GROUP BY l_suppkey)
        SELECT s_suppkey, s_name, s_address, s_phone, total_revenue
        FROM supplier JOIN revenue ON s_suppkey = supplier_no
        WHERE total_revenue = (SELECT MAX(total_revenue) FROM revenue) ORDER BY s_suppkey""",
    16: """SELECT p_brand, p_type, p_size, COUNT(DISTINCT ps_suppkey) AS supplier_cnt
        FROM partsupp JOIN part ON p_partkey = ps_partkey
        WHERE p_brand <> 'Brand#45' AND p_type NOT LIKE 'MEDIUM POLISHED%' AND p_size IN (49, 14, 23, 45, 19, 3, 36, 9)
        AND ps_suppkey NOT IN (SELECT s_suppkey FROM supplier WHERE s_comment LIKE '%Customer%Complaints%')
        GROUP BY p_brand, p_type, p_size ORDER BY supplier_cnt DESC, p_brand, p_type, p_size""",
    17: """SELECT SUM(l_extendedprice) / 7.0 AS avg_yearly FROM lineitem JOIN part ON p_partkey = l_partkey
        WHERE p_brand = 'Brand#23' AND p_container = 'MED BOX'
        AND l_quantity < (SELECT 0.2 * AVG(l_quantity) FROM lineitem WHERE l_partkey = p_partkey)""",
    18: """SELECT c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, SUM(l_quantity) AS quantity
        FROM customer JOIN orders ON c_custkey = o_custkey JOIN lineitem ON o_orderkey = l_orderkey
        WHERE o_orderkey IN (SELECT l_orderkey FROM lineitem GROUP BY l_orderkey HAVING SUM(l_quantity) > 300)
        GROUP BY c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice
        ORDER BY o_totalprice DESC, o_orderdate LIMIT 100""",
    19: f"""SELECT SUM({_REVENUE}) AS revenue FROM lineitem JOIN part ON p_partkey = l_partkey
        WHERE l_shipmode IN ('AIR', 'AIR REG') AND l_shipinstruct = 'DELIVER IN PERSON'
        AND ({_container(12, "SM CASE, SM BOX, SM PACK, SM PKG", 1, 5)}
        OR {_container(23, "MED BAG, MED BOX, MED PKG, MED PACK", 10, 10)}
        OR {_container(34, "LG CASE, LG BOX, LG PACK, LG PKG", 20, 15)})""",
    20: f"""SELECT s_name, s_address FROM supplier JOIN nation ON s_nationkey = n_nationkey
        WHERE n_name = 'CANADA' AND s_suppkey IN (
            SELECT ps_suppkey FROM partsupp
            WHERE ps_partkey IN (SELECT p_partkey FROM part WHERE p_name LIKE 'forest%') AND ps_availqty > (
                SELECT 0.5 * SUM(l_quantity) FROM lineitem WHERE l_partkey = ps_partkey AND l_suppkey = ps_suppkey
                AND {_within("l_shipdate", "1994-01-01", "1995-01-01")}))
        ORDER BY s_name""",
    21: """SELECT s_name, COUNT(*) AS numwait
        FROM supplier JOIN lineitem l1 ON s_suppkey = l1.l_suppkey JOIN orders ON o_orderkey = l1.l_orderkey
        JOIN nation ON s_nationkey = n_nationkey
        WHERE o_orderstatus = 'F' AND l1.l_receiptdate > l1.l_commitdate AND n_name = 'SAUDI ARABIA'
        AND EXISTS (SELECT * FROM lineitem l2 WHERE l2.l_orderkey = l1.l_orderkey AND l2.l_suppkey <> l1.l_suppkey)
        AND NOT EXISTS (
            SELECT * FROM lineitem l3 WHERE l3.l_orderkey = l1.l_orderkey AND l3.l_suppkey <> l1.l_suppkey
            AND l3.l_receiptdate > l3.l_commitdate)
        GROUP BY s_name ORDER BY numwait DESC, s_name LIMIT 100""",
    22: f"""SELECT cntrycode, COUNT(*) AS numcust, SUM(c_acctbal) AS totacctbal FROM (
            SELECT {_COUNTRY} AS cntrycode, c_acctbal FROM customer WHERE {_CHOSEN_COUNTRY}
            AND c_acctbal > (SELECT AVG(c_acctbal) FROM customer WHERE c_acctbal > 0.00 AND {_CHOSEN_COUNTRY})
            AND NOT EXISTS (SELECT * FROM orders WHERE o_custkey = c_custkey)) AS custsale
        GROUP BY cntrycode ORDER BY cntrycode""",
}
